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
    setting: { name: "syntax", values: { "": "detect", gbnf: "gbnf", lark: "lark", w3c: "w3c", iso: "iso" } },
    read: (text, syntax) => ({ grammar: { type: "ebnf", value: text, syntax: syntax || undefined } }),
    locate: locate.inGrammar,
  },
  tools: {
    label: "Tools",
    hint: "A list in OpenAI's form. Small models judge poorly whether to call one, so keep “required”.",
    coloured: true,
    setting: { name: "tool_choice", values: { required: "required", auto: "auto", none: "none" } },
    read: (text, choice) => ({ tools: parse(text).value, tool_choice: choice }),
    locate: locate.inTools,
  },
};

export class Structure {
  #texts;
  #shown = "text";
  #setting = element("select");
  #check = checker(
    () => this.read(),
    (problem) => this.#show(problem),
  );
  #editor = new Editor(byId("editor"), () => this.#edited());
  #kind = segments(
    byId("kind"),
    Object.fromEntries(Object.entries(KINDS).map(([kind, { label }]) => [kind, label])),
    () => this.load(this.#kind.value),
  );

  /** `texts` holds what each kind starts with. */
  constructor(texts) {
    this.#texts = { ...texts };
    this.#setting.onchange = () => this.#edited();
  }

  load(kind, text = this.#texts[kind] ?? "") {
    const { label, hint, coloured, setting } = KINDS[kind];
    this.#kind.value = this.#shown = kind;
    byId("editor").hidden = byId("verdict").hidden = kind === "text";
    byId("kind-hint").textContent = hint;
    this.#setting.replaceChildren(...Object.entries(setting?.values ?? {}).map((each) => option(...each)));
    byId("kind-options").replaceChildren(setting ? element("label", {}, setting.name, this.#setting) : "");
    byId("kind-options").hidden = !setting;
    this.#editor.open(text, label, coloured);
    this.#edited(0);
  }

  /** The request's fields. Throws a Fault. */
  read() {
    return KINDS[this.#shown].read(this.#editor.text, this.#setting.value);
  }

  recheck() {
    this.#edited(0);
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
      const unused = this.#shown === "tools" && this.#setting.value === "none";
      verdict.textContent = unused ? "Valid, but not compiled, as no tool may be called" : "Compiles";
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
