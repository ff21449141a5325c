// Each part of the page that isn't a chart over time, as a function of the latest snapshot.

const LEVELS = { ok: "Healthy", warning: "Needs a look", error: "Trouble" };
const IDLE = { waiting: "Not started", finished: "Finished", stopped: "Stopped" };
const TONES = { working: "ok", up: "ok", waiting: "idle", left: "idle", unknown: "idle", stopped: "idle", silent: "warning" };
const BINS = 16;
const TABLES_MAPPED = 8;
const MOVES_SHOWN = 10;

const stateTag = (state) => tag(TONES[state] ?? "error", state);

// The first few of a long list, unless its button has been pressed.
function firstOf(items, count, name) {
  const button = byId(`all-${name}`), all = button.ariaExpanded === "true";
  button.hidden = items.length <= count;
  show(button, all ? "Show fewer" : `Show all ${whole(items.length)}`);
  return all ? items : items.slice(0, count);
}

function table(headings, rows) {
  return element("table", element("thead", element("tr", headings)), element("tbody", rows));
}

function showState(job) {
  const [first, ...others] = job.findings, label = LEVELS[job.level] ?? IDLE[job.state];
  document.title = `${GLYPHS[job.level]} ${label} · aps`;
  // A screen reader hears of a change of state, but not of each second's figures.
  const gist = `${job.state} ${job.findings.map((finding) => finding.kind)}`;
  if (byId("state").dataset.gist !== gist) show(byId("announcer"), job.summary);
  byId("state").dataset.gist = gist;
  byId("state").className = job.level;
  show(byId("address"), job.address.replaceAll(",", ", "));
  show(byId("level"), `${GLYPHS[job.level]} ${label}`);
  show(byId("summary"), job.summary);
  show(byId("advice"), first?.advice);
  show(byId("findings"), others.map((finding) => element("li", tag(finding.level, finding.text), ` ${finding.advice}`)));
  show(byId("activity"), first && job.activity);
}

function showWorkers(job) {
  const figures = {
    Steps: (worker) => whole(worker.steps),
    "Own step": (worker) => seconds(worker.step_seconds),
    Lag: (worker) => whole(worker.lag),
    Heartbeat: (worker) => ago(job.time - worker.last_heartbeat),
  };
  const rows = firstOf(job.workers, 12, "workers").map((worker) =>
    element(
      "tr",
      element("th", { scope: "row" }, `${worker.rank} `, element("small", worker.name), job.groups[1] && element("small", worker.group)),
      element("td", stateTag(worker.state), worker.waiting && element("small", worker.waiting)),
      Object.entries(figures).map(([label, read]) => element("td.number", { "data-label": label }, read(worker))),
      element("td", worker.time && sharesBar(worker.time)),
    ),
  );
  const headings = [element("th", "Worker"), element("th", "State"), ...Object.keys(figures).map((label) => element("th.number", label)), element("th", "Time")];
  const readers = job.readers.length && note(`Readers: ${whole(job.readers.length)}`);
  show(byId("workers"), rows.length ? table(headings, rows) : note("No worker has joined."), readers);
}

function sharesBar(time) {
  const parts = Object.entries(time).filter(([, share]) => share >= 0.005);
  const label = parts.map(([name, share]) => `${percent(share)} ${name}`).join(", ");
  const bars = parts.map(([name, share]) => element(`i.${name}`, { style: `flex: ${Math.round(100 * share)}` }));
  return element("div.shares", { role: "img", "aria-label": label, title: label }, bars);
}

function showStaleness(job) {
  const figures = job.groups.filter((group) => Object.keys(group.staleness).length).map((group) => {
    const mode = group.staleness_bound == null ? `${group.consistency}, so it has no bound` : `${group.consistency}, with ${whole(group.workers)} at work`;
    const caption = element("figcaption", job.groups[1] && element("b", group.name), element("span.muted", mode));
    return element("figure", caption, histogram(group.staleness, group.staleness_bound));
  });
  show(byId("staleness"), figures.length ? element("div.charts", figures) : note("Nothing has been pushed."));
}

function histogram(counts, bound) {
  const entries = Object.entries(counts).map(([least, count]) => [+least, count]);
  const most = Math.max(entries.at(-1)[0], bound ?? 0);
  // A power of two, so that no bucket straddles two bins. The last is spare, for the bound's label.
  const width = 2 ** Math.max(Math.ceil(Math.log2((most + 1) / BINS)), 0);
  const bins = Array(Math.max(Math.floor(most / width) + 2, 8)).fill(0);
  for (const [least, count] of entries) bins[Math.floor(least / width)] += count;
  const total = bins.reduce((a, b) => a + b), tallest = Math.max(...bins);
  const words = bins.flatMap((count, bin) => (count ? `${percent(count / total)} from ${bin * width}` : []));
  const columns = bins.map((count, bin) =>
    element(
      "div.bin",
      count > 0 && element("span", count < total / 200 ? "<1%" : percent(count / total)),
      count > 0 && element("i", { style: `height: ${Math.ceil((80 * count) / tallest)}px` }),
      element("span", number(bin * width), width > 1 && width < 64 && element("span.upto", `–${number((bin + 1) * width - 1)}`)),
      bound != null && Math.floor(bound / width) === bin && element(2 * bin > bins.length ? "b.bound.late" : "b.bound", `bound ${bound}`),
    ),
  );
  const label = `${words.join(", ")}${bound == null ? "" : `; the bound is ${bound}`}`;
  return element("div.histogram", { role: "img", "aria-label": label }, columns);
}

const meter = (share) => element("i.meter", { style: `--fill: ${share.toFixed(2)}` });

function backupOf({ backup, backup_progress: progress }) {
  if (backup && progress === 1) return backup;
  return tag("warning", progress == null ? "none" : `catching up, ${percent(progress)}`);
}

function showServers(job) {
  const backups = job.etcd?.backups > 0, spares = job.etcd?.spares.length && note(`Spares: ${job.etcd.spares.join(", ")}`);
  const linked = job.servers.some((server) => server.link);
  const mapped = job.tables.slice(0, TABLES_MAPPED), rest = job.table_count - mapped.length;
  const largest = Math.max(...mapped.flatMap((each) => each.memory));
  const part = (size) => element("td.part", size ? element("div", { style: `--fill: ${Math.min(size / largest, 1).toFixed(2)}` }, bytes(size)) : "");
  const rows = job.servers.map((server, index) => {
    const sizes = mapped.map((each) => each.memory[index]);
    return element(
      "tr",
      element("th", { scope: "row" }, server.address),
      element("td", { title: server.error ?? "" }, stateTag(server.state)),
      element("td", server.device ?? UNKNOWN),
      element("td", percent(server.share), server.lent && " lent"),
      linked && element("td", bits(server.link && 8 * server.link)),
      element("td", server.max_memory ? `${bytes(server.memory)} of ${bytes(server.max_memory)}` : UNKNOWN),
      element("td", meter(server.load ?? 0), percent(server.load)),
      backups && element("td", backupOf(server)),
      sizes.map(part),
      rest > 0 && part(sizes.reduce((left, size) => left - size, server.memory)),
    );
  });
  const headings = [
    ...["Server", "State", "Device", "Share", ...(linked ? ["Link"] : []), "Memory", "Load", ...(backups ? ["Backup"] : [])].map((label) => element("th", label)),
    ...mapped.map((each) => element("th.part", { title: each.name }, each.name, element("small", [...(each.rows ? [`${whole(each.rows)} rows`] : []), each.dtype, ...each.rules].join(" · ")))),
    rest > 0 && element("th.part", `${whole(rest)} more`),
  ];
  const offers = (job.offers ?? []).map(({ address, reason }) => note(`${address} ${reason ? `has no share, since ${reason}` : "is joining"}.`));
  show(byId("servers"), table(headings, rows), spares, ...offers, job.moves?.length > 0 && movesOf(job));
}

function movesOf(job) {
  const rows = job.moves.slice(-MOVES_SHOWN).reverse().map((move) =>
    element("tr", [moment(move.time, job.time), bytes(move.bytes), seconds(move.seconds), seconds(move.held), move.cause].map((text) => element("td", text))),
  );
  return table(["Move", "Moved", "Took", "Writes held", "Since"].map((label) => element("th", label)), rows);
}

function showNorms(job) {
  const sampled = job.tables.filter((each) => Object.keys(each.gradient_norms).length);
  const norms = sampled.flatMap((each) => {
    const entries = Object.entries(each.gradient_norms);
    return entries.map(([tensor, norm]) => [!entries[1] ? each.name : sampled[1] ? `${each.name}: ${tensor}` : tensor, norm]);
  });
  const powers = norms.filter(([, norm]) => norm).map(([, norm]) => Math.log10(norm));
  const low = Math.floor(Math.min(...powers)) - 1, high = Math.ceil(Math.max(...powers));
  const items = firstOf(norms, 18, "norms").map(([name, norm]) =>
    element("li", element("span", name), meter(norm ? (Math.log10(norm) - low) / (high - low) : 0), element("span.number", number(norm))),
  );
  show(byId("norms"), items.length ? element("ul", items) : note("No gradient has been sampled."));
}

function showEvents(job, events) {
  const items = firstOf(events.toReversed(), 10, "events").map(({ time, kind, text }) => {
    const { glyph, tone } = MARKS[kind] ?? { glyph: "·", tone: "idle" };
    return element("li", element("span.muted", moment(time, job.time)), element(`span.tag.${tone}`, { "aria-hidden": true }, glyph), element("span", text));
  });
  show(byId("events"), items.length ? element("ul", items) : note("Nothing has happened."));
}
