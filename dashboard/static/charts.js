// Series over time, with the job's events marked on them. A missing value is a gap.

const PLOT_HEIGHT = 160;
const FONT = "11px system-ui, sans-serif";
const palette = {};

// A canvas can't read the style sheet, so its colours are looked up whenever the theme changes.
function readPalette() {
  const probe = document.body.appendChild(element("i"));
  for (const name of ["first", "second", "line", "muted", "ok", "warning", "error", "idle"]) {
    probe.style.color = `var(--${name})`;
    palette[name] = getComputedStyle(probe).color;
  }
  probe.remove();
}

class Chart {
  // `lines` are [series, label] pairs: one, or two.
  constructor(parent, title, lines, format, { fromZero = false, marked = false } = {}) {
    Object.assign(this, { title, lines, format, fromZero, marked, events: [], visible: false });
    this.caption = element("figcaption");
    this.box = element("div.plot", { tabindex: 0, role: "img", "aria-label": `${title} over time. Arrow keys read its values.` });
    this.figure = parent.appendChild(element("figure", this.caption, this.box));
    this.box.addEventListener("keydown", (event) => this.onKey(event));
    this.box.addEventListener("blur", () => this.plot?.setCursor({ left: -10, top: -10 }));
    new ResizeObserver(() => this.plot?.setSize(this.size())).observe(this.box);
    new IntersectionObserver((seen) => {
      this.visible = seen.at(-1).isIntersecting;
      this.draw();
    }).observe(this.box);
  }

  update(run, first) {
    const columns = this.lines.map(([name]) => run.series[name] ?? run.times.map(() => null));
    this.data = [run.times, ...columns].map((column) => column.slice(first));
    this.events = this.marked ? run.events : [];
    this.describe();
    if (this.visible || !this.plot) this.draw();
  }

  draw() {
    if (this.plot) this.plot.setData(this.data);
    else if (this.data) this.plot = new uPlot(this.options(), this.data, this.box);
  }

  // The values under the cursor, or else the latest.
  describe() {
    const [times, ...columns] = this.data;
    const pointed = this.plot?.cursor.idx ?? null;
    const values = this.lines.map(([, label], line) => {
      const value = this.format(columns[line][pointed ?? times.length - 1]);
      return label ? element("span", element(line ? "i.second" : "i"), `${label} ${value}`) : element("span", value);
    });
    const when = times[pointed] && element("span.muted", moment(times[pointed], times.at(-1)));
    show(this.caption, element("b", this.title), when, values);
  }

  onKey(event) {
    const times = this.data[0], last = times.length - 1;
    const at = this.plot.cursor.idx ?? last, stride = Math.ceil(times.length / 100);
    const to = { ArrowLeft: at - stride, ArrowRight: at + stride, Home: 0, End: last }[event.key];
    if (to === undefined || last < 0) return;
    event.preventDefault();
    const left = this.plot.valToPos(times[Math.min(Math.max(to, 0), last)], "x");
    this.plot.setCursor({ left: Math.max(left, 0), top: PLOT_HEIGHT / 2 });
    show(byId("announcer"), this.caption.innerText);
  }

  size() {
    return { width: this.box.clientWidth, height: PLOT_HEIGHT };
  }

  options() {
    const axis = { font: FONT, stroke: () => palette.muted, ticks: { show: false }, grid: { width: 1, stroke: () => palette.line } };
    const series = this.lines.map((_, line) => {
      const colour = () => palette[line ? "second" : "first"];
      const points = { show: false, size: 4, fill: colour, filter: isolated };
      return { stroke: colour, width: 1.75, dash: line ? [5, 4] : [], points };
    });
    return {
      ...this.size(),
      padding: [14, 22, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false } },
      scales: {
        x: { range: (plot, least, most) => (least == null ? [null, null] : [Math.min(plot.data[0][0], most - 10), plot.data[0].at(-1)]) },
        y: this.fromZero ? { range: (plot, least, most) => [0, 1.08 * most || 1] } : {},
      },
      axes: [
        { ...axis, size: 24, space: 80, grid: { show: false }, values: timeLabels },
        { ...axis, size: 56, space: 28, values: (plot, ticks) => ticks.map(this.format) },
      ],
      series: [{}, ...series],
      hooks: { setCursor: [() => this.describe()], draw: [(plot) => drawMarks(plot, this.events)] },
    };
  }
}

// A value between two gaps has no line, so it gets a dot.
function isolated(plot, series) {
  const values = plot.data[series];
  return [...values.keys()].filter((i) => values[i] != null && values[i - 1] == null && values[i + 1] == null);
}

function timeLabels(plot, ticks, axis, space, step) {
  const days = ticks.at(-1) - ticks[0] > 86400;
  const format = uPlot.fmtDate(step < 60 ? "{HH}:{mm}:{ss}" : days ? "{WWW} {HH}:{mm}" : "{HH}:{mm}");
  return ticks.map((time) => format(new Date(1000 * time)));
}

function drawMarks({ ctx, bbox, data, valToPos }, events) {
  const scale = devicePixelRatio, drawn = new Set();
  let free = -Infinity; // where the next glyph has room
  ctx.save();
  Object.assign(ctx, { font: `bold ${12 * scale}px system-ui, sans-serif`, textAlign: "center", textBaseline: "bottom", lineWidth: scale });
  ctx.setLineDash([2 * scale, 3 * scale]);
  for (const { kind, time } of events) {
    // What happened between two surveys may be a moment outside the first or the last.
    if (!MARKS[kind] || !(time > data[0][0] - 2)) continue;
    const x = Math.min(Math.max(valToPos(time, "x", true), bbox.left), bbox.left + bbox.width);
    const place = `${kind} ${Math.round(x / (12 * scale))}`;
    if (drawn.has(place)) continue;
    drawn.add(place);
    ctx.strokeStyle = ctx.fillStyle = palette[MARKS[kind].tone];
    const beside = Math.max(x, free);
    if (beside - x <= 24 * scale) {
      ctx.fillText(MARKS[kind].glyph, beside, bbox.top);
      free = beside + 11 * scale;
    }
    ctx.stroke(new Path2D(`M${x} ${bbox.top}v${bbox.height}`));
  }
  ctx.restore();
}

class Charts {
  constructor() {
    const traffic = byId("traffic"), fromZero = { fromZero: true };
    this.reported = new Map();
    this.traffic = [
      new Chart(traffic, "Updates/s", [["rate:updates"]], number, fromZero),
      new Chart(traffic, "Bytes/s", [["rate:received", "up"], ["rate:sent", "down"]], bytes, fromZero),
      new Chart(traffic, "Latency", [["rate:latency_median", "median"], ["rate:latency_p99", "99%"]], seconds, fromZero),
    ];
  }

  update(run, span) {
    const rank = (name) => (name === "metric:loss" ? 0 : name.startsWith("lr:") ? 2 : 1);
    const names = Object.keys(run.series).filter((name) => !name.startsWith("rate:")).sort((a, b) => rank(a) - rank(b));
    const several = names.filter((name) => rank(name) === 2).length > 1;
    for (const [name, chart] of this.reported) {
      if (!names.includes(name) && this.reported.delete(name)) chart.figure.remove();
    }
    names.forEach((name, place) => {
      if (this.reported.has(name)) return;
      const own = name.slice(name.indexOf(":") + 1), isRate = rank(name) === 2;
      const title = !isRate ? own : several ? `learning rate of ${own}` : "learning rate";
      const parent = byId("reported"), chart = new Chart(parent, title, [[name]], number, { marked: true, fromZero: isRate });
      if (parent.children[place] !== chart.figure) parent.insertBefore(chart.figure, parent.children[place]);
      this.reported.set(name, chart);
    });
    byId("unreported").hidden = names.some((name) => rank(name) < 2);
    const kinds = Object.entries(MARKS).filter(([kind]) => run.events.some((event) => event.kind === kind));
    show(byId("marks"), kinds.map(([, mark]) => element("span", element(`span.tag.${mark.tone}`, mark.glyph), ` ${mark.label}`)));
    const first = span ? run.times.findIndex((time) => time >= run.times.at(-1) - span) : 0;
    for (const chart of [...this.reported.values(), ...this.traffic]) chart.update(run, first);
  }
}
