// Builds elements. A string only ever becomes a text node.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const option = (value, label = value) => element("option", { value }, label);

/** Fills `holder` with one radio button for each entry of `labels`. */
export function segments(holder, labels, onChange) {
  const radios = Object.entries(labels).map(([value, label]) => {
    const radio = element("input", { type: "radio", name: holder.id, value, onchange: onChange });
    holder.append(element("label", {}, radio, element("span", {}, label)));
    return radio;
  });
  return {
    get value() {
      return radios.find((radio) => radio.checked).value;
    },
    set value(wanted) {
      radios.find((radio) => radio.value === wanted).checked = true;
    },
  };
}

/** The server's messages and docstrings put names in backticks. */
export function withCode(text) {
  return text.split(/`([^`]*)`/).map((piece, index) => (index % 2 ? element("code", {}, piece) : piece));
}
