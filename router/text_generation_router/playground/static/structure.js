// The card in which a grammar or a list of tools is written, and checked as it is typed.

import { blamesInput, checker, describe } from "./checker.js";
import { byId, element, option, segments, withCode } from "./dom.js";
import { Editor } from "./editor.js";
import { Fault, parse } from "./json.js";
import * as locate from "./locate.js";

const KINDS = {
  text: { label: "None", hint: "The model may write anything.", read: () => ({}) },
  json: {
    label: "JSON Schema",
    hint: "A chat shows the schema to the model. In a prompt, describe the answer yourself.",
    coloured: true,
    read: (text) => ({ grammar: { type: "json", value: parse(text).value } }),
    locate: locate.inSchema,
  },
  regex: {
    label: "Regex",
    hint: "The whole answer matches it, as with Python's re.fullmatch. The model doesn't see it.",
    read: (text) => ({ grammar: { type: "regex", value: text } }),
    locate: locate.inRegex,
  },
  choice: {
    label: "Choice",
    hint: "The answer is one of these lines. Empty ones don't count.",
    read: (text) => ({ grammar: { type: "choice", value: text.split("\n").filter(Boolean) } }),
  },
  ebnf: {
    label: "EBNF",
    hint: "GBNF, Lark, or W3C or ISO EBNF. The model doesn't see it.",
    coloured: true,
    settings: { syntax: ["detect", "gbnf", "lark", "w3c", "iso"] },
    read: (text, { syntax }) => ({ grammar: { type: "ebnf", value: text, ...(syntax !== "detect" && { syntax }) } }),
    locate: locate.inGrammar,
  },
  tools: {
    label: "Tools",
    hint: "A list in OpenAI's form. A small model needs “required” to call one, and “auto” to answer after a result.",
    coloured: true,
    settings: { tool_choice: ["required", "auto"], parallel_tool_calls: [false, true] },
    read: (text, settings) => ({ tools: parse(text).value, ...settings }),
    locate: locate.inTools,
  },
};

const menusFor = (settings) =>
  Object.entries(settings).map(([name, values]) =>
    element("label", {}, name, element("select", { name }, ...values.map((each) => option(String(each))))),
  );

export class Structure {
  #texts;
  #menus = new Map(Object.entries(KINDS).map(([kind, { settings = {} }]) => [kind, menusFor(settings)]));
  #shown = "text";
  #check = checker(
    () => this.#fields(),
    (problem) => this.#show(problem),
  );
  #editor = new Editor(byId("editor"), () => this.#edited());
  #kind = segments(
    byId("kind"),
    Object.fromEntries(Object.entries(KINDS).map(([kind, { label }]) => [kind, label])),
    () => this.#open(this.#kind.value),
  );

  /** `texts` holds what each kind starts with. */
  constructor(texts) {
    this.#texts = { ...texts };
    byId("kind-options").onchange = () => this.#edited(0);
  }

  load(kind, text = "") {
    this.#texts[kind] = text;
    this.#menus.set(kind, menusFor(KINDS[kind].settings ?? {}));
    this.#open(kind);
  }

  /** The request's fields. Throws a Fault that names its place, for the other cards to show. */
  read() {
    try {
      return this.#fields();
    } catch (error) {
      if (!(error instanceof Fault)) throw error;
      const place = locate.lineAndColumn(this.#editor.text, locate.spanAt(this.#editor.text, error.at)[0]);
      throw new Fault(`${KINDS[this.#shown].label}, ${place}: ${error.message}`);
    }
  }

  recheck() {
    this.#edited(0);
  }

  /** Shows a kind as it was left. */
  #open(kind) {
    const { label, hint, coloured } = KINDS[kind];
    this.#kind.value = this.#shown = kind;
    byId("editor").hidden = byId("verdict").hidden = kind === "text";
    byId("kind-hint").textContent = hint;
    const menus = this.#menus.get(kind);
    byId("kind-options").replaceChildren(...menus);
    byId("kind-options").hidden = !menus.length;
    this.#editor.open(this.#texts[kind] ?? "", label, coloured);
    this.#edited(0);
  }

  #fields() {
    const { read, settings } = KINDS[this.#shown];
    const menus = [...byId("kind-options").querySelectorAll("select")];
    const chosen = menus.map(({ name, selectedIndex }) => [name, settings[name][selectedIndex]]);
    return read(this.#editor.text, Object.fromEntries(chosen));
  }

  #edited(pause) {
    this.#texts[this.#shown] = this.#editor.text;
    Object.assign(byId("verdict"), { className: "pending", textContent: "Checking…" });
    this.#check(pause);
  }

  #show(problem) {
    const verdict = byId("verdict");
    verdict.className = problem ? "bad" : "good";
    if (!problem) {
      verdict.textContent = "Compiles";
      return this.#editor.mark(null);
    }
    const text = this.#editor.text;
    const message = describe(problem).replace(/^invalid grammar: /, "");
    let span = null;
    if (problem instanceof Fault) span = locate.spanAt(text, problem.at);
    else if (blamesInput(problem)) span = KINDS[this.#shown].locate?.(message, text);
    this.#editor.mark(span, blamesInput(problem));
    if (!span) return verdict.replaceChildren(...withCode(message));
    const onclick = () => this.#editor.select(span);
    const place = element("button", { className: "link", onclick }, locate.lineAndColumn(text, span[0]));
    verdict.replaceChildren(place, ": ", ...withCode(message.replace(/^line \d+, column \d+[:,] /, "")));
  }
}
