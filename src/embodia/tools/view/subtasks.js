// This module shows the open episode's subtasks, and lets the user set them. Frames count as recorded.

import {element, make} from "./dom.js";

export class Subtasks {
  #player;
  #save;
  #episode = null;

  // `save` is called with a frame and the text of the subtask that starts there. No text removes it.
  constructor(player, save) {
    this.#player = player;
    this.#save = save;
    element("subtask").onfocus = () => player.pauseAt(player.frame);
    element("name-subtask").onclick = () => element("subtask").select();
    element("subtask-form").onsubmit = event => {
      event.preventDefault();
      const text = element("subtask").value.trim();
      if (!text) return element("subtask").focus();
      element("subtask").blur();
      element("subtask").value = "";
      save(player.frame, text);
    };
  }

  show(episode) {
    this.#episode = episode;
    const {subtasks, length} = episode;
    const ends = [...subtasks.slice(1).map(({start}) => start), length];
    element("subtasks").replaceChildren(...subtasks.map((subtask, index) => this.#line(subtask, ends[index])));
    element("subtask-starts").replaceChildren(...subtasks.map(({start}) => {
      const tick = make("div");
      tick.style.left = `${100 * start / Math.max(length - 1, 1)}%`;
      return tick;
    }));
    // The texts of earlier episodes are offered again, as a policy learns best from the same wording.
    const offered = new Set([...element("subtask-texts").options].map(({value}) => value));
    const texts = new Set(subtasks.map(({text}) => text)).values().filter(text => !offered.has(text));
    element("subtask-texts").append(...texts.map(text => new Option("", text)));
    this.drawFrame();
  }

  #line({start, text, by, credit}, end) {
    const go = Object.assign(make("button", "frames", `${start}:${end}`), {title: "Go to its first frame"});
    go.onclick = () => this.#player.pauseAt(start);
    const rename = make("button", "", "Rename");
    rename.onclick = () => {
      this.#player.pauseAt(start);
      element("subtask").value = text;
      element("subtask").select();
    };
    const remove = make("button", "", "Remove");
    remove.onclick = () => this.#save(start, "");
    return make("li", "", go, make("span", "text", text, " ", make("span", `tag ${by}`, credit)), rename, remove);
  }

  drawFrame() {
    const subtasks = this.#episode?.subtasks ?? [];
    const present = subtasks.findLastIndex(({start}) => start <= this.#player.frame);
    [...element("subtasks").children].forEach((line, index) => line.ariaCurrent = index === present);
    const subtask = subtasks[present];
    const credit = subtask?.by === "model" ? [" ", make("span", "tag model", subtask.credit)] : [];
    element("present-subtask").hidden = !subtasks.length;
    element("present-subtask").replaceChildren(subtask?.text ?? "No subtask yet", ...credit);
  }
}
