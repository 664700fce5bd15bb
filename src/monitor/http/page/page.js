// Asks /latencyz each second for the interval since an earlier answer. What the broker says is only ever set as text.

const REFRESH_MS = 1000;
const PATIENCE_MS = 10_000;
const HISTORY_POINTS = 60;
const SLOWEST = 5;
const NOTHING = "–";
const MEANINGS = {
  socket: "In the kernel, until the turn that read it",
  paused: "Held while its publisher was paused",
  parse: "The read, and what came before it in the turn",
  route: "Finding its recipients, and copying it to them",
  ring: "On its way to another shard",
  stream: "In a stream's inbox",
  sync: "Its answer waited for a stream's commit",
  output: "In its receiver's output",
  send: "The turn's sends",
};

const byId = (id) => document.getElementById(id);
/** The cursors of earlier answers, oldest first. */
let cursors = [];
/** Each shard's recent p99s. */
const history = new Map();
let latest;

function scaled(value, units) {
  const rounded = Number(value.toPrecision(3));
  const step = Math.min(units.length - 1, Math.max(0, Math.floor(Math.log10(rounded) / 3)));
  return `${Number((rounded / 1000 ** step).toPrecision(3))}${units[step]}`;
}
const duration = (ns) => scaled(ns, [" ns", " µs", " ms", " s"]);
const amount = (count) => scaled(count, ["", " k", " M", " G"]);
const percent = (share) => (share === null ? NOTHING : `${(100 * share).toFixed(1)}%`);
const percentile = (histogram, name) => (histogram.count ? duration(histogram[name]) : NOTHING);
const timeOfDay = (time) => new Date(time).toLocaleTimeString();

function gauge(share) {
  const [cell, meter] = [document.createDocumentFragment(), document.createElement("meter")];
  meter.value = share;
  cell.append(percent(share), meter);
  return cell;
}

function sparkline(values) {
  const [svg, line] = ["svg", "polyline"].map((name) => document.createElementNS("http://www.w3.org/2000/svg", name));
  const [top, offset] = [Math.max(1, ...values), HISTORY_POINTS - values.length];
  line.setAttribute("points", values.map((value, x) => `${2 * (offset + x)},${19 - (18 * value) / top}`).join(" "));
  svg.append(line);
  return svg;
}

/** Each column is a title, a function from a row to its cell, and perhaps a class. */
function fill(id, rows, columns) {
  const table = byId(id);
  table.replaceChildren();
  const head = table.createTHead().insertRow();
  for (const [title, , className = ""] of columns) {
    head.append(Object.assign(document.createElement("th"), { textContent: title, scope: "col", className }));
  }
  const body = table.createTBody();
  for (const row of rows) {
    const line = body.insertRow();
    for (const [, cell, className = ""] of columns) Object.assign(line.insertCell(), { className }).append(cell(row));
  }
  if (rows.length === 0) {
    const none = { textContent: "None in this interval", colSpan: columns.length, className: "none" };
    Object.assign(body.insertRow().insertCell(), none);
  }
}

const percentileColumns = (histogramOf) =>
  Object.entries({ p50: "p50", p99: "p99", p999: "p99.9", max: "Max" }).map(([name, title]) => [
    title,
    (row) => percentile(histogramOf(row), name),
  ]);

function showShards(report) {
  const perSecond = (name) => (row) => amount((1e9 * row.counters[name]) / report.interval_ns);
  fill("shards", [...report.shards, { ...report.all, shard: "all" }], [
    ["Shard", (row) => row.shard],
    ["Load", (row) => (report.sampling === "off" ? NOTHING : gauge(row.load))],
    ["In/s", perSecond("received_messages")],
    ["Out/s", perSecond("sent_messages")],
    ...percentileColumns((row) => row.total_ns),
    ["p99, last minute", (row) => sparkline(history.get(row.shard))],
    ["Turn p99", (row) => percentile(row.turn_ns, "p99")],
    ["L1 hits", (row) => percent(row.l1_hit_rate)],
    ["Parks/s", perSecond("parks")],
    ["Preempted/s", perSecond("preemptions")],
  ]);
}

function showStages(summary) {
  const stages = Object.entries(summary.stages_ns).map(([name, histogram]) => ({ name, histogram }));
  const sum = stages.reduce((sum, { histogram }) => sum + histogram.sum, 0);
  fill("stages", stages, [
    ["Stage", (row) => row.name],
    ["Where that is", (row) => MEANINGS[row.name] ?? "", "text"],
    ...percentileColumns((row) => row.histogram),
    ["Share of the time", (row) => gauge(sum ? row.histogram.sum / sum : 0)],
  ]);
}

function showSlowest(shards) {
  const slowest = (list, length) =>
    shards.flatMap((shard) => shard[list]).sort((a, b) => b[length] - a[length]).slice(0, SLOWEST);
  const longestFirst = (parts) => Object.entries(parts).filter(([, ns]) => ns).sort((a, b) => b[1] - a[1]);
  const where = (parts) => longestFirst(parts).slice(0, 3).map(([name, ns]) => `${name} ${duration(ns)}`).join(", ");
  const work = ({ work }) => Object.entries(work).filter(([, count]) => count).map((pair) => pair.join("=")).join(" ");
  fill("messages", slowest("slowest_messages", "total_ns"), [
    ["At", (row) => timeOfDay(row.time)],
    ["Took", (row) => duration(row.total_ns)],
    ["Mostly in", (row) => where(row.stages_ns), "text"],
    ["From", (row) => `cid ${row.cid}, shard ${row.from_shard}`],
    ["To", (row) => `cid ${row.receiver_cid}, shard ${row.shard}`],
    ["Bytes", (row) => row.bytes],
    ["Recipients", (row) => row.recipients],
  ]);
  fill("turns", slowest("slowest_turns", "wall_ns"), [
    ["At", (row) => timeOfDay(row.time)],
    ["Shard", (row) => row.shard],
    ["Took", (row) => duration(row.wall_ns)],
    ["Off the CPU", (row) => duration(row.off_cpu_ns)],
    ["Preempted", (row) => row.involuntary_switches],
    ["Faults", (row) => row.minor_faults + row.major_faults],
    ["Mostly in", (row) => row.mostly, "text"],
    ["Work", work, "text"],
  ]);
}

function show() {
  if (!latest) return;
  const scope = byId("scope");
  scope.length = Math.min(scope.length, latest.shards.length + 1);
  for (const { shard } of latest.shards.slice(scope.length - 1)) scope.add(new Option(`shard ${shard}`, shard));
  const chosen = latest.shards[scope.value];
  showShards(latest);
  showStages(chosen ?? latest.all);
  showSlowest(chosen ? [chosen] : latest.shards);
}

function say(text, isProblem) {
  Object.assign(byId("status"), { textContent: text, className: isProblem ? "problem" : "" });
  document.body.classList.toggle("stale", isProblem);
}

async function refresh() {
  const windowMs = 1000 * byId("window").value;
  while (cursors.length > 1 && performance.now() - cursors[1].at >= windowMs) cursors.shift();
  const url = `${document.body.dataset.base}/latencyz?slowest=${SLOWEST}&since=${cursors[0]?.cursor ?? "start"}`;
  const response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (response.status === 400 && cursors.length > 0) {
    // The broker has restarted, or forgotten the cursor.
    cursors = [];
    return refresh();
  }
  if (!response.ok) throw new Error(`status ${response.status}`);
  latest = await response.json();
  cursors.push({ cursor: latest.cursor, at: performance.now() });
  for (const { shard = "all", total_ns } of [...latest.shards, latest.all]) {
    history.set(shard, [...(history.get(shard) ?? []), total_ns.p99].slice(-HISTORY_POINTS));
  }
  const samples = `${amount(latest.all.counters.samples)} samples in ${duration(latest.interval_ns)}`;
  say(latest.sampling === "off" ? "Nothing is timed: latency_sampling is off" : samples, false);
  show();
}

byId("scope").addEventListener("change", show);
for (;;) {
  if (byId("paused").checked || document.hidden) cursors = cursors.slice(-1);
  else await refresh().catch((error) => say(`The broker does not answer (${error.message})`, true));
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
