// This module takes the clicks that show SAM 2 what `embodia augment` must keep of each camera's pictures.

import {element, make} from "./dom.js";

const COLOURS = ["#00c2ff", "#ffd400", "#ff5cd6", "#4be35b", "#ff8a1f", "#b48cff"];  // of the objects, in turn
const MARKS_ACROSS = 36;  // a mark's size is this share of the picture's width

function svg(tag, attributes = {}, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

export class Clicks {
  #player;
  #change;
  #cameras = [];  // what the server says of each camera's clicks
  #layers = [];  // over each camera's video
  #episode = null;

  // `change` sends a change of the open episode's clicks, and calls `show` with the result.
  constructor(player, change) {
    this.#player = player;
    this.#change = change;
    element("mark").onclick = () => {
      element("mark").ariaPressed = element("opened").classList.toggle("marking");
      player.pauseAt(player.frame);
    };
    element("object").onkeydown = event => event.key === "Enter" && event.target.blur();
  }

  // Call this after the player has opened the episode.
  open(episode) {
    this.#episode = episode.row.episode;
    this.#layers = [...element("cameras").querySelectorAll("video")].map((video, index) => {
      // A view box is fitted into its element just as the video's picture is.
      const layer = svg("svg", {class: "clicks"});
      layer.video = video;
      layer.onclick = event => this.#add(index, event);
      video.addEventListener("loadedmetadata", () => this.drawMarks());
      video.after(layer);
      return layer;
    });
    this.show(episode.clicks);
  }

  get isMarking() {
    return element("opened").classList.contains("marking");
  }

  show(cameras) {
    this.#cameras = cameras;
    element("objects").replaceChildren(...this.#names().map(name => new Option(name)));
    element("marked").replaceChildren(...cameras.map(camera => this.#summary(camera)));
    this.drawMarks();
  }

  // Draw the clicks of the frame that is shown.
  drawMarks() {
    this.#layers.forEach((layer, index) => {
      const {videoWidth: width, videoHeight: height} = layer.video;
      const {camera, clicks} = this.#cameras[index];
      const here = clicks.filter(click => click.frame === this.#player.frame);
      layer.setAttribute("viewBox", `0 0 ${width} ${height}`);
      layer.replaceChildren(...here.map(click => {
        const place = `translate(${click.x * width} ${click.y * height}) scale(${width / MARKS_ACROSS})`;
        const mark = svg("g", {transform: place},
          svg("title", {}, `${click.inside ? "" : "Not "}${click.object}. Click to remove.`),
          svg("circle", {r: .5, fill: this.#colour(click.object)}),
          svg("path", {d: click.inside ? "M-.3 0h.6M0-.3v.6" : "M-.3 0h.6"}));
        mark.onclick = event => {
          event.stopPropagation();
          this.#change({camera, remove: click});
        };
        return mark;
      }));
    });
  }

  #add(index, event) {
    const layer = this.#layers[index];
    // The picture of a video that plays or seeks may not be that of the player's frame.
    if (this.#player.playing || layer.video.seeking) return this.#player.pauseAt(this.#player.frame);
    const point = new DOMPoint(event.clientX, event.clientY).matrixTransform(layer.getScreenCTM().inverse());
    const [x, y] = [point.x / layer.video.videoWidth, point.y / layer.video.videoHeight].map(value => Number(value.toFixed(4)));
    if (![x, y].every(value => value >= 0 && value <= 1)) return;
    const object = element("object").value.trim() || "robot";
    this.#change({camera: this.#cameras[index].camera, add: {frame: this.#player.frame, x, y, object, inside: !event.shiftKey}});
  }

  #names() {
    return [...new Set(["robot", ...this.#cameras.flatMap(({objects}) => objects.map(({name}) => name))])];
  }

  #colour(name) {
    return COLOURS[this.#names().indexOf(name) % COLOURS.length];
  }

  #summary({camera, clicks, shared, objects}) {
    const line = make("li", "controls", make("b", "", camera));
    if (!objects.length) line.append(make("span", "note", "No clicks, so its pictures stay as they are."));
    for (const {name, episode} of objects) {
      const tag = make("span", "tag", name);
      tag.style.borderLeft = `.6rem solid ${this.#colour(name)}`;
      line.append(tag);
      if (episode !== this.#episode) line.append(Object.assign(make("a", "", `from episode ${episode}`), {href: `#${episode}`}));
      for (const frame of new Set(clicks.filter(click => click.object === name).map(click => click.frame))) {
        line.append(Object.assign(make("button", "", `frame ${frame}`), {onclick: () => this.#player.pauseAt(frame)}));
      }
    }
    if (clicks.length) {
      const box = Object.assign(make("input"), {type: "checkbox", checked: shared});
      box.onchange = () => {
        box.blur();  // so that the keys work again
        this.#change({camera, shared: box.checked});
      };
      line.append(make("label", "", box, " Use these alone, here and in the following episodes"));
    }
    return line;
  }
}
