// Numbers into text, and text into elements. Nothing on this page is ever parsed as HTML.

const UNKNOWN = "–";
const GLYPHS = { ok: "●", idle: "○", warning: "▲", error: "✕" };
const MARKS = {
  join: { glyph: "+", tone: "ok", label: "join" },
  death: { glyph: "✕", tone: "error", label: "death" },
  failover: { glyph: "⇄", tone: "warning", label: "failover" },
  checkpoint: { glyph: "◆", tone: "idle", label: "checkpoint" },
  restore: { glyph: "↺", tone: "warning", label: "restore" },
  move: { glyph: "→", tone: "idle", label: "move" },
  unmoved: { glyph: "↛", tone: "warning", label: "failed move" },
  unsaved: { glyph: "◇", tone: "error", label: "failed checkpoint" },
  refusal: { glyph: "!", tone: "warning", label: "refused gradient" },
};
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const DATED = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });

const byId = (id) => document.getElementById(id);
const known = (format) => (value) => (value == null ? UNKNOWN : format(value));
const whole = known(WHOLE.format);
const percent = known((share) => `${Math.round(100 * share)}%`);
const number = known((value) => {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e15)) return value.toExponential(2).replace(/\.?0+e/, "e");
  return size >= 1e4 ? SHORT.format(value) : String(+value.toPrecision(size < 1000 ? 3 : 4));
});

function inUnits(units) {
  return known((value) => {
    const [size, unit] = units.findLast(([size]) => value >= size) ?? units[0];
    return value ? `${+(value / size).toPrecision(3)} ${unit}` : "0";
  });
}
const bytes = inUnits([[1, "B"], [1e3, "kB"], [1e6, "MB"], [1e9, "GB"], [1e12, "TB"]]);
const bits = inUnits([[1, "bit/s"], [1e3, "kbit/s"], [1e6, "Mbit/s"], [1e9, "Gbit/s"]]);
const seconds = inUnits([[1e-6, "µs"], [1e-3, "ms"], [1, "s"], [60, "min"], [3600, "h"]]);
const ago = (age) => (age < 1.5 ? "now" : `${seconds(Math.round(age))} ago`);

function moment(time, now = time) {
  const today = new Date(1000 * time).toDateString() === new Date(1000 * now).toDateString();
  return (today ? CLOCK : DATED).format(1000 * time);
}

// element("td.number", { title: "…" }, "text", child, …). The attributes may be left out.
function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

// Changes only what differs, so that a selection, a tooltip or a scroll survives an update.
function show(parent, ...children) {
  const wanted = children.flat().filter(Boolean).map((child) => (child instanceof Node ? child : new Text(child)));
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old.hasChildNodes() && old.cloneNode().isEqualNode(node.cloneNode())) show(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

const tag = (tone, text) => element(`span.tag.${tone}`, `${GLYPHS[tone]} `, text);
const note = (text) => element("p.muted", text);
