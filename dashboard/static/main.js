// Shows the run that came with the page and, unless this is a saved report, follows its updates.

const SILENT_MS = 4000;
const RETRY_MS = 1000;
const given = JSON.parse(byId("data").textContent);
const charts = new Charts();
let run = given.run;
let span = 0; // the seconds that the charts show, or 0 for all

function render() {
  showState(run.snapshot); // for the tab's title, even while it is hidden
  if (document.hidden && given.live) return;
  charts.update(run, span);
  for (const section of [showWorkers, showStaleness, showServers, showNorms, showEvents]) section(run.snapshot, run.events);
}

function append({ snapshot, point }) {
  const last = run.events.at(-1)?.id ?? 0;
  run.snapshot = snapshot;
  run.events.push(...snapshot.events.filter((event) => event.id > last));
  if (!point) return;
  for (const name in point.values) run.series[name] ??= run.times.map(() => null);
  for (const name in run.series) run.series[name].push(point.values[name] ?? null);
  run.times.push(point.time);
}

function showLink(up) {
  byId("offline").hidden = up;
  show(byId("link"), up ? tag("ok", "live") : tag("error", "offline"));
  if (up) return;
  const ended = ["finished", "stopped"].includes(run.snapshot.state);
  const news = ended ? "The job has ended, and its dashboard has closed" : "Lost the connection to the dashboard, and trying again";
  show(byId("offline"), `${news}. This is the job as of ${moment(run.snapshot.time)}.`);
  if (ended) return;
  document.title = `${GLYPHS.error} Offline · aps`;
  show(byId("level"), `${GLYPHS.idle} Unknown`);
}

function connect() {
  const socket = new WebSocket(new URL("_updates", location).href.replace(/^http/, "ws"));
  let watchdog = setTimeout(lost, SILENT_MS);
  function lost() {
    clearTimeout(watchdog);
    socket.onclose = socket.onmessage = null;
    socket.close();
    showLink(false);
    setTimeout(connect, RETRY_MS);
  }
  socket.onclose = lost;
  socket.onmessage = ({ data }) => {
    clearTimeout(watchdog);
    watchdog = setTimeout(lost, SILENT_MS);
    const message = JSON.parse(data);
    if (message.run) run = message.run;
    else append(message);
    showLink(true);
    render();
  };
}

function repaint() {
  readPalette();
  render();
}

const darkness = matchMedia("(prefers-color-scheme: dark)");
darkness.addEventListener("change", repaint);
document.addEventListener("visibilitychange", render);
byId("theme").addEventListener("click", () => {
  const root = document.documentElement.dataset;
  root.theme = (root.theme ? root.theme === "dark" : darkness.matches) ? "light" : "dark";
  repaint();
});
for (const button of byId("ranges").children) {
  button.addEventListener("click", () => {
    for (const other of byId("ranges").children) other.ariaPressed = other === button;
    span = +button.dataset.seconds;
    render();
  });
}
for (const button of document.querySelectorAll("[aria-expanded]")) {
  button.addEventListener("click", () => {
    button.ariaExpanded = button.ariaExpanded !== "true";
    render();
  });
}

repaint();
byId("save").hidden = !given.live;
if (given.live) connect();
else show(byId("link"), `Saved ${DATED.format(1000 * run.snapshot.time)}`);
