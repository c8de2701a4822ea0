// The tokens of an answer, and the alternatives of the one that is pointed at or has the focus.

import { byId, element } from "./dom.js";

const GAP = 6; // pixels between a token, its tooltip and the window's edge
const FOLLOWED = 40; // pixels from the end, within which the view follows new tokens
const ORIGINS = {
  sampled: ["Sampled", "The model's own choice, among what the grammar and the settings left."],
  forced: ["Forced by the grammar", "No other text could come here."],
  steered: ["Steered to close", "The model's own choice left no room to finish within the budget, or went on with a loop of calls."],
};
const MOVES = {
  ArrowLeft: (span) => span.previousElementSibling,
  ArrowRight: (span) => span.nextElementSibling,
  Home: (span) => span.parentElement.firstElementChild,
  End: (span) => span.parentElement.lastElementChild,
};

export class Tokens {
  #holder = byId("tokens");
  #tooltip = byId("alternatives");
  #tokens = new WeakMap();
  #explained = null;
  #tabStop = null; // only one, so that Tab leaves a long answer in one press

  constructor() {
    const holder = this.#holder;
    const focused = () => (holder.contains(document.activeElement) ? document.activeElement : null);
    holder.addEventListener("pointerover", ({ target }) => this.#explain(target));
    holder.addEventListener("pointerleave", () => this.#explain(focused()));
    holder.addEventListener("focusout", () => this.#explain(null));
    holder.addEventListener("focusin", ({ target }) => {
      if (this.#tokens.has(target)) this.#moveTabStop(target);
      this.#explain(target);
    });
    holder.addEventListener("keydown", (event) => {
      if (!(event.key in MOVES && this.#tokens.has(event.target)) || event.altKey || event.metaKey) return;
      event.preventDefault();
      MOVES[event.key](event.target)?.focus();
    });
    addEventListener("keydown", ({ key }) => key === "Escape" && this.#explain(null));
    for (const type of ["scroll", "resize"]) addEventListener(type, () => this.#place(), true);
  }

  clear() {
    this.#explain(null);
    this.#tabStop = null;
    this.#holder.replaceChildren();
  }

  add(tokens) {
    const holder = this.#holder;
    const following = holder.scrollHeight - holder.scrollTop - holder.clientHeight < FOLLOWED;
    for (const token of tokens) {
      const span = element("span", { className: `token ${token.origin}`, tabIndex: -1 }, token.text);
      span.classList.toggle("special", token.special);
      this.#tokens.set(holder.appendChild(span), token);
      if (!this.#tabStop) this.#moveTabStop(span);
    }
    if (following) holder.scrollTop = holder.scrollHeight;
  }

  #moveTabStop(span) {
    if (this.#tabStop) this.#tabStop.tabIndex = -1;
    (this.#tabStop = span).tabIndex = 0;
  }

  #explain(span) {
    const token = this.#tokens.get(span);
    this.#explained?.removeAttribute("aria-describedby");
    this.#explained = token ? span : null;
    this.#tooltip.hidden = !token;
    if (!token) return;
    span.setAttribute("aria-describedby", this.#tooltip.id);
    this.#tooltip.replaceChildren(...explanation(token));
    this.#place();
  }

  #place() {
    if (!this.#explained) return;
    const anchor = this.#explained.getClientRects()[0];
    const { offsetWidth: width, offsetHeight: height, style } = this.#tooltip;
    const { clientWidth, clientHeight } = document.documentElement;
    const fitsBelow = anchor.bottom + height + 2 * GAP <= clientHeight;
    style.left = `${Math.max(GAP, Math.min(anchor.left, clientWidth - width - GAP))}px`;
    style.top = `${fitsBelow ? anchor.bottom + GAP : Math.max(GAP, anchor.top - height - GAP)}px`;
  }
}

function explanation(token) {
  const [title, meaning] = ORIGINS[token.origin];
  const candidates = token.top.some(({ id }) => id === token.id) ? token.top : [...token.top, token];
  const rows = candidates.map(({ id, text, probability }) =>
    element(
      "li",
      { className: id === token.id ? "chosen" : "" },
      element("code", {}, visible(text)),
      element("progress", { value: probability, ariaHidden: "true" }),
      element("span", {}, percent(probability)),
    ),
  );
  const notes = [
    meaning,
    token.origin === "forced" && rows.length > 1 && "The model chose only where the token ends.",
    !token.text && "It shows no text: it holds part of a character, or of a stop string.",
  ];
  const heading = element("span", { className: `token ${token.origin}` }, title);
  return [
    element("header", {}, heading, element("small", {}, `id ${token.id}`)),
    element("ol", {}, ...rows),
    element("p", { className: "hint" }, notes.filter(Boolean).join(" ")),
  ];
}

const visible = (text) => text.replace(/[ \n\t\r]/g, (each) => ({ " ": "·", "\n": "↵", "\t": "⇥", "\r": "␍" })[each]);

const percent = (share) => (share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(share === 1 ? 0 : 1)}%`);
