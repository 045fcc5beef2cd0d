"use strict";
// Draws what report.cpp gathers. Names from the model only ever become text.

const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const color = (name) => getComputedStyle(document.body).getPropertyValue("--" + name);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

const LEFT = 78, RIGHT = 16, ROW = 24, AXIS = 28, MOST_ROWS = 2000;
let run, view;  // The run on show, and the cycles of it that are in view.

// Text

const whole = (n) => Math.round(n).toLocaleString("en-US");
const percent = (x) => (100 * x).toFixed(x < 0.0995 ? 2 : 1) + "%";
const short = (n) => n.toLocaleString("en-US", {notation: "compact", maximumSignificantDigits: 3})
                      .replace("B", "G");
const time = (ms) => ms < 1 ? `${short(1000 * ms)} µs` : `${short(ms)} ms`;
const joules = (uj) =>
    uj < 1 ? `${short(1000 * uj)} nJ` : uj < 1000 ? `${short(uj)} µJ` : `${short(uj / 1000)} mJ`;

function bytes(n) {
  const power = clamp(Math.floor(Math.log2(n) / 10), 0, 4);
  return `${+(n / 1024 ** power).toPrecision(4)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const dot = (name) => element("i", {className: "dot", style: `background: var(--${name})`});

function showHeader() {
  const {summary, hardware} = data, {npu, spm} = hardware;
  document.title = $("title").textContent = `${data.model || "Queue"} on ${hardware.name}`;
  $("hardware").textContent =
      `${npu.num_te} TE and ${npu.num_ve} VE at ${npu.clock_mhz} MHz, ` +
      `${spm.num_banks} banks of ${bytes(spm.bank_size_bytes)}, ` +
      `${whole(data.peak_macs)} MACs and ${short(data.peak_bytes)} DRAM bytes a cycle`;
  const busy = ({per_engine: all}) => percent(sum(all.map((one) => one.utilization)) / all.length);
  const tiles = [
    [whole(summary.cycles_total), `cycles, ${time(summary.milliseconds)}`],
    summary.roofline_cycles &&
        [(summary.cycles_total / summary.roofline_cycles).toFixed(2) + "×", "the roofline"],
    [short(summary.macs), "MACs"],
    [bytes(summary.dram_bytes_read + summary.dram_bytes_write), "DRAM traffic"],
    [busy(summary.te), `TE busy; VE ${busy(summary.ve)}`],
    [percent(summary.dma.bandwidth_utilization), "DRAM busy"],
    [joules(summary.energy_uj), `${percent(summary.energy.dram_uj / summary.energy_uj || 0)} in DRAM`],
    [`${short(summary.area_mm2)} mm²`, `${percent(summary.area.spm_mm2 / summary.area_mm2 || 0)} SPM`],
    summary.tokens && [time(summary.time_to_first_token_ms), "to the first token"],
    summary.tokens_per_second && [whole(summary.tokens_per_second), "tokens a second"],
    summary.tokens && [bytes(sum(Object.values(summary.kv_cache))), "KV traffic"],
  ];
  for (const [value, label] of tiles.filter(Boolean))
    $("tiles").append(element("div", {className: "tile"}, element("b", {}, value), label));
  for (const bound of ["TE", "VE", "MOVE", "DRAM", "HOST", "latency"])
    $("legend").append(element("span", {}, dot(bound), bound));
}

// Drawing

function pen(canvas, height) {
  canvas.style.height = height + "px";
  const width = Math.max(canvas.clientWidth, 2 * LEFT), context = canvas.getContext("2d");
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  context.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(context, {font: "12px system-ui, sans-serif", textBaseline: "middle"});
  const ink = color("soft"), faint = color("rule");
  return {
    context,
    right: width - RIGHT,
    box(fill, alpha, ...place) {
      Object.assign(context, {fillStyle: fill, globalAlpha: alpha}).fillRect(...place);
    },
    rule(...place) { this.box(faint, 1, ...place); },
    label(text, x, y, textAlign = "right") {
      Object.assign(context, {fillStyle: ink, globalAlpha: 1, textAlign}).fillText(text, x, y);
    },
  };
}

const plotWidth = () => $("timeline").clientWidth - LEFT - RIGHT;
const xOf = (cycle, width) => LEFT + (cycle - view.start) / view.span * width;
const cycleAt = (x, width = plotWidth()) => view.start + (x - LEFT) / width * view.span;

function drawTimeAxis(p, height) {
  const width = p.right - LEFT, rough = Math.max(1, view.span / (width / 110));
  const decade = 10 ** Math.floor(Math.log10(rough));
  const step = decade * [1, 2, 5, 10].find((factor) => factor * decade >= rough);
  for (let at = Math.ceil(view.start / step) * step; at <= view.start + view.span; at += step) {
    const x = xOf(at, width);
    p.rule(x, 0, 1, height + 4);
    if (x < p.right - 20) p.label(whole(at), x, height + 15, "center");
  }
  p.label("cycle", LEFT - 34, height + 15);
}

// A bar is [start, cycles, layer, opcode, id, commands]. Gives the first that ends after `cycle`.
function firstBar(bars, cycle) {
  let low = 0, high = bars.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (bars[middle][0] + bars[middle][1] > cycle) high = middle;
    else low = middle + 1;
  }
  return low;
}

function drawTimeline() {
  const height = run.tracks.length * ROW, p = pen($("timeline"), height + AXIS);
  const width = p.right - LEFT;
  drawTimeAxis(p, height);
  run.tracks.forEach(({engine, lane, bars}, row) => {
    const fill = color(engine), y = row * ROW + 3;
    p.label(`${engine} ${lane}`, LEFT - 8, y + 9);
    // Bars under a pixel wide add up to how busy that pixel is.
    const busy = new Float32Array(Math.ceil(width) + 1);
    for (let i = firstBar(bars, view.start); bars[i]?.[0] < view.start + view.span; ++i) {
      const [start, cycles, layer] = bars[i], shade = run.layers[layer]?.odd ? 0.62 : 1;
      const left = Math.max(LEFT, xOf(start, width));
      const size = Math.min(p.right, xOf(start + cycles, width)) - left;
      if (size >= 3) {
        p.box(fill, shade, left, y, size > 8 ? size - 1 : size, ROW - 6);
        continue;
      }
      for (let from = left - LEFT, x = Math.floor(from); x < from + size; ++x)
        busy[x] += shade * (Math.min(x + 1, from + size) - Math.max(x, from));
    }
    for (const [x, share] of busy.entries())
      if (share) p.box(fill, clamp(share, 0.15, 1), LEFT + x, y, 1, ROW - 6);
  });
}

// Calls draw(x, level) for each pixel, with the mean of the windows under it.
function forEachLevel(levels, width, draw) {
  const windowAt = (x) => Math.min(levels.length - 1, Math.floor(cycleAt(x, width) / run.window));
  for (let x = LEFT; x < LEFT + width && levels.length; ++x) {
    const under = levels.slice(windowAt(x), Math.max(windowAt(x) + 1, windowAt(x + 1)));
    draw(x, sum(under) / under.length);
  }
}

function drawOccupancy() {
  const banks = run.spm_bytes, bankBytes = data.hardware.spm.bank_size_bytes;
  const strip = Math.min(14, 256 / banks.length), stripsTop = 124;
  const dramTop = stripsTop + banks.length * strip + 22, height = dramTop + 64;
  const p = pen($("occupancy"), height + AXIS), width = p.right - LEFT, fill = color("SPM");
  drawTimeAxis(p, height);
  const area = (levels, most, top, size, name, scale, shade) => {
    p.rule(LEFT, top, width, 1);
    p.label(scale, LEFT - 8, top);
    p.label(name, LEFT - 8, top + size / 2);
    forEachLevel(levels, width, (x, level) =>
        p.box(shade, 0.85, x, top + size, 1, -size * Math.min(1, level / most)));
  };
  const capacity = banks.length * bankBytes;
  area(run.live, capacity, 8, 108, "SPM live", bytes(capacity), fill);
  banks.forEach((levels, bank) => {
    const y = stripsTop + bank * strip;
    if (bank % Math.ceil(13 / strip) === 0) p.label(`bank ${bank}`, LEFT - 8, y + strip / 2);
    forEachLevel(levels, width, (x, level) =>
        p.box(fill, 0.05 + 0.95 * level / bankBytes, x, y, 1, strip * 0.88));
  });
  area(run.dram_bytes_per_kilocycle, 1000 * data.peak_bytes, dramTop, 64, "DRAM",
       `${short(data.peak_bytes)} B/cycle`, color("DRAM"));
}

let spots = [];

function drawRoofline() {
  const top = 16, bottom = 330, p = pen($("roofline"), bottom + 46), {context} = p;
  const ridge = data.peak_macs / data.peak_bytes;
  const points = run.layers.filter((layer) => layer.macs && layer.busy);
  const decades = (values) => {
    const logs = values.filter(Number.isFinite).map(Math.log10).sort((a, b) => a - b);
    return [Math.floor(logs[0] - 0.1), Math.ceil(logs.at(-1) + 0.1)];
  };
  const [x0, x1] = decades([ridge / 8, ridge * 4, ...points.map((layer) => layer.intensity)]);
  const [y0, y1] = decades([data.peak_macs / 8, data.peak_macs, ...points.map((l) => l.rate)]);
  const x = (value) => LEFT + Math.min(1, (Math.log10(value) - x0) / (x1 - x0)) * (p.right - LEFT);
  const y = (value) => bottom - (Math.log10(value) - y0) / (y1 - y0) * (bottom - top);
  for (let power = x0; power <= x1; ++power) {
    p.rule(x(10 ** power), top, 1, bottom - top);
    p.label(short(10 ** power), x(10 ** power), bottom + 14, "center");
  }
  for (let power = y0; power <= y1; ++power) {
    p.rule(LEFT, y(10 ** power), p.right - LEFT, 1);
    p.label(short(10 ** power), LEFT - 8, y(10 ** power));
  }
  p.label("MACs a DRAM byte (no traffic: right edge)", (LEFT + p.right) / 2, bottom + 34, "center");
  p.label("MACs a cycle", LEFT + 6, top + 12, "left");

  const foot = Math.max(10 ** x0, 10 ** y0 / data.peak_bytes);
  Object.assign(context, {strokeStyle: color("ink"), lineWidth: 1.5}).beginPath();
  context.moveTo(x(foot), y(foot * data.peak_bytes));
  context.lineTo(x(ridge), y(data.peak_macs));
  context.lineTo(p.right, y(data.peak_macs));
  context.stroke();

  spots = points.map((layer) => ({layer, x: x(layer.intensity), y: y(layer.rate)}));
  for (const spot of spots) {
    Object.assign(context, {fillStyle: color(spot.layer.bound), globalAlpha: 0.65}).beginPath();
    context.arc(spot.x, spot.y, Math.min(14, 3 + 28 * Math.sqrt(spot.layer.share)), 0, 2 * Math.PI);
    context.fill();
  }
}

// The table

const COLUMNS = [
  ["Layer", "name"], ["Op", "op"], ["Cycles", "cycles", whole], ["Share", "share", percent],
  ["Busy", "busy", whole], ["Roofline", "roofline", whole], ["Bound by", "bound"],
  ["MACs", "macs", short], ["DRAM read", "read", bytes], ["DRAM written", "written", bytes],
  ["Energy", "energy", joules],
  ["Weight error", "weight_error", percent], ["Activation error", "activation_error", percent],
];
let sorting = {key: null, sign: 1};

function layerRow(layer) {
  const cells = COLUMNS.map(([, key, format]) => {
    const value = layer[key];
    if (format) return element("td", {}, typeof value === "number" ? format(value) : "–");
    const mark = key === "bound" ? dot(value) : "";
    return element("td", {className: "text", title: value}, mark, value);
  });
  const onclick = () => {
    const span = layer.end - layer.start;
    look(layer.start - span / 20, span * 1.1);
    $("timeline").scrollIntoView({block: "center"});
  };
  return element("tr", layer.end ? {onclick} : {}, ...cells);
}

function showTable() {
  const headings = COLUMNS.map(([title, key, format]) => element("th", {
    className: format ? "" : "text",
    ariaSort: key === sorting.key ? (sorting.sign > 0 ? "ascending" : "descending") : null,
    onclick() {
      sorting = {key, sign: key === sorting.key ? -sorting.sign : format ? -1 : 1};
      showTable();
    },
  }, title));
  const wanted = $("filter").value.toLowerCase(), {key, sign} = sorting;
  const rows = run.layers.filter(
      (layer) => layer.commands && `${layer.name} ${layer.op}`.toLowerCase().includes(wanted));
  if (key) rows.sort((a, b) => sign * ((a[key] > b[key]) - (a[key] < b[key])));
  $("layers").tHead.replaceChildren(element("tr", {}, ...headings));
  $("layers").tBodies[0].replaceChildren(...rows.slice(0, MOST_ROWS).map(layerRow));
  const cut = rows.length > MOST_ROWS ? `the first ${whole(MOST_ROWS)} of ` : "";
  $("shown").textContent = `${cut}${whole(rows.length)} layers`;
}

// Looking around

function look(start, span) {
  const all = Math.max(1, run.cycles);
  span = clamp(span, Math.min(20, all), all);
  view = {start: clamp(start, 0, all - span), span};
  drawTimeline();
  drawOccupancy();
}

function zoom(factor, pivot = view.start + view.span / 2) {
  look(pivot - (pivot - view.start) * factor, view.span * factor);
}

const describe = {
  timeline(x, y) {
    const bars = run.tracks[Math.floor(y / ROW)]?.bars ?? [];
    const bar = bars[firstBar(bars, cycleAt(x - 1))];
    if (!bar || x < LEFT || bar[0] > cycleAt(x + 1)) return null;
    const [start, cycles, layer, opcode, id, commands] = bar;
    return `${run.layers.at(layer).name}\n${data.opcodes[opcode]}, entry ${id}` +
           (commands > 1 ? ` and ${commands - 1} more` : "") +
           `\n${whole(cycles)} cycles from ${whole(start)}`;
  },
  occupancy(x) {
    const index = Math.floor(cycleAt(x) / run.window);
    return x >= LEFT && index in run.live &&
           `cycle ${whole(cycleAt(x))}\n${bytes(run.live[index])} live in SPM\n` +
           `${short(run.dram_bytes_per_kilocycle[index] / 1000)} DRAM bytes a cycle`;
  },
  roofline(x, y) {
    const away = (spot) => Math.hypot(spot.x - x, spot.y - y);
    const near = spots.filter((spot) => away(spot) < 12).sort((a, b) => away(a) - away(b));
    const layer = near[0]?.layer;
    return layer && `${layer.name}\n${whole(layer.cycles)} cycles, bound by ${layer.bound}\n` +
                    `${short(layer.rate)} MACs a cycle, ${short(layer.intensity)} a byte`;
  },
};

function listen() {
  const tip = $("tip");
  for (const [id, textAt] of Object.entries(describe)) {
    $(id).onpointerleave = () => { tip.hidden = true; };
    $(id).onpointermove = (event) => {
      if (event.buttons && id !== "roofline")
        look(view.start - event.movementX / plotWidth() * view.span, view.span);
      tip.textContent = textAt(event.offsetX, event.offsetY) || "";
      tip.hidden = !tip.textContent;
      tip.style.left = Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20) + "px";
      tip.style.top = event.clientY + 14 + "px";
    };
  }
  $("timeline").onwheel = $("occupancy").onwheel = (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoom(Math.exp(clamp(event.deltaY, -40, 40) / 100), cycleAt(event.offsetX));
  };
  $("zoom-in").onclick = () => zoom(1 / 3);
  $("zoom-out").onclick = () => zoom(3);
  $("zoom-all").onclick = () => look(0, Infinity);
  $("filter").oninput = showTable;
  onresize = matchMedia("(prefers-color-scheme: dark)").onchange = () => {
    look(view.start, view.span);
    drawRoofline();
  };
}

function prepare(one) {
  one.live = one.dram_bytes_per_kilocycle.map((_, i) => sum(one.spm_bytes.map((bank) => bank[i])));
  let working = 0;
  for (const layer of one.layers) {
    layer.odd = layer.commands && working++ % 2;
    layer.share = layer.cycles / Math.max(1, one.cycles);
    layer.rate = layer.macs / Math.max(layer.cycles, layer.busy);
    layer.intensity = layer.macs / (layer.read + layer.written);
  }
  for (const [start, cycles, index] of one.tracks.flatMap((track) => track.bars)) {
    const layer = one.layers.at(index);
    layer.start = Math.min(layer.start ?? start, start);
    layer.end = Math.max(layer.end ?? 0, start + cycles);
  }
}

function show(chosen) {
  run = chosen;
  const buttons = data.runs.map((one) =>
      element("button", {ariaPressed: one === run, onclick: () => show(one)}, one.title));
  $("runs").replaceChildren(...(buttons.length > 1 ? buttons : []));
  showTable();
  look(0, Infinity);
  drawRoofline();
}

data.runs.forEach(prepare);
showHeader();
listen();
show(data.runs[0]);
