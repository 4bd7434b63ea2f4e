// This module plays an episode's cameras in step. The first camera is the clock, and the others follow it.

import {element, make, say} from "./dom.js";

const DRIFT_SECONDS = 0.3;  // a camera that is further out of step jumps; a nearer one catches up by its speed
const CATCH_UP = 4;  // the change of speed for each second of drift

export class Player {
  frame = 0;  // counted from the episode's first recorded frame
  playing = false;
  #episode = null;
  #videos = [];
  #onChange;
  #lastTick = 0;
  #position = 0;  // in frames, with their fraction

  // `onChange` is called whenever `frame` or `playing` changes.
  constructor(onChange) {
    this.#onChange = onChange;
    requestAnimationFrame(time => this.#tick(time));
  }

  open(episode) {
    for (const video of this.#videos) {  // or it would go on downloading
      video.removeAttribute("src");
      video.load();
    }
    this.#episode = episode;
    this.#videos = episode.cameras.map((camera, index) => this.#video(camera, index));
    const figures = this.#videos.map((video, index) => make("figure", "", video, make("figcaption", "", episode.cameras[index].name)));
    element("cameras").replaceChildren(...figures);
    this.playing = false;
    this.seek(episode.trim[0]);
  }

  #video(camera, index) {
    const address = form => `/episodes/${this.#episode.row.episode}/${form}/${index}`;
    const converted = address("converted");
    const video = Object.assign(make("video"), {muted: true, playsInline: true, src: address("stored")});
    video.start = camera.start;  // seconds, as a file may hold many episodes
    // A browser may lack the stored codec, such as HEVC, and then the server converts the episode.
    const convert = async () => {
      if (!video.isConnected) return;
      if (video.getAttribute("src") === converted) {
        const reply = await fetch(converted);
        return say(reply.ok ? `This browser cannot play ${camera.name}.` : await reply.text(), true);
      }
      video.start = 0;
      video.src = converted;
    };
    video.onerror = convert;
    video.onloadedmetadata = () => video.videoWidth ? this.#align(video) : convert();
    return video;
  }

  // Play or pause. At the end of the kept frames, playing starts again from their beginning.
  toggle() {
    const [start, end] = this.#episode.trim;
    this.playing = !this.playing;
    const isAtAnEnd = this.frame === end - 1 || this.frame === this.#episode.length - 1;
    this.seek(this.playing && isAtAnEnd ? start : this.frame);
  }

  pauseAt(frame) {
    this.playing = false;
    this.seek(frame);
  }

  seek(frame) {
    this.frame = Math.max(0, Math.min(frame, this.#episode.length - 1));
    this.#position = this.frame + 0.5;  // the middle of a frame is safe from rounding
    this.#videos.forEach(video => this.#align(video));
    this.#onChange();
  }

  #align(video) {
    video.currentTime = video.start + this.#position / this.#episode.fps;
    if (!this.playing) video.pause();
  }

  #tick(time) {
    requestAnimationFrame(next => this.#tick(next));
    const elapsed = (time - this.#lastTick) / 1000;
    this.#lastTick = time;
    if (!this.playing) return;
    const {fps, trim, length} = this.#episode;
    const speed = Number(element("speed").value);
    const working = this.#videos.filter(video => !video.error);
    // All wait while one is loading, so that none runs ahead.
    if (working.some(video => video.seeking || (video.readyState < video.HAVE_FUTURE_DATA && !video.ended))) {
      return working.forEach(video => video.pause());
    }
    const [clock] = working;
    this.#position = clock ? (clock.currentTime - clock.start) * fps : this.#position + elapsed * speed * fps;
    const last = (this.frame < trim[1] ? trim[1] : length) - 1;
    if (this.#position >= last || clock?.ended) return this.pauseAt(last);
    for (const video of working) {
      const behind = video.start + this.#position / fps - video.currentTime;
      if (Math.abs(behind) > DRIFT_SECONDS * speed) this.#align(video);
      video.playbackRate = Math.max(speed / 2, Math.min(speed + CATCH_UP * behind, 2 * speed));
      if (video.paused && !video.ended) video.play().catch(() => {});  // a pause may interrupt it
    }
    const frame = Math.max(0, Math.floor(this.#position));
    if (frame !== this.frame) {
      this.frame = frame;
      this.#onChange();
    }
  }
}
