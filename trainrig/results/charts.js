
const charts = JSON.parse(document.getElementById("charts").textContent);
const RED = "#d33";
const COLOURS = ["#2f76d2", "#ee8a12", "#2ba04a", "#9459c9", "#17a9b8", "#d45fb0", "#96613f", "#a0a51b"];
const colour = (number) => COLOURS[number % COLOURS.length];
// Plotly reads some HTML in its labels.
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const brief = (text) => (text.length > 48 ? `${text.slice(0, 47)}…` : text);

async function loadPlotly() {
  if (!charts.length) return;
  const packed = Uint8Array.from(atob(document.getElementById("library").textContent), (c) => c.charCodeAt(0));
  const code = await new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
  document.head.append(Object.assign(document.createElement("script"), { textContent: code }));
}

// Beside sound curves, one that blew up does not set the scale.
function scaleOf(chart, lines) {
  if (chart.top) return [0, chart.top * 1.04];
  const sound = lines.filter((line) => !line.isDiverged);
  if (!sound.length || sound.length === lines.length) return undefined;
  const values = sound.flatMap((line) => line.points.map(([, y]) => (chart.is_log ? Math.log10(y) : y)));
  const [low, high] = [Math.min(...values), Math.max(...values)];
  return low < high ? [low - (high - low) / 15, high + (high - low) / 15] : undefined;
}

function heightAt(points, x) {
  const next = points.findIndex(([at]) => at >= x);
  if (next < 1) return points.at(next)?.[1] ?? 1;
  const [[x0, y0], [x1, y1]] = points.slice(next - 1);
  return y0 + ((y1 - y0) * (x - x0)) / (x1 - x0);
}

// Over time, nothing was measured between two attempts.
function withGaps(line) {
  const isFirstAfter = (index, x) => index && line.points[index - 1][0] < x && x <= line.points[index][0];
  return line.points.flatMap((point, index) =>
    line.resumes.some((x) => isFirstAfter(index, x)) ? [[point[0], null], point] : [point]);
}

function tracesOf(chart, line, range, isFaint) {
  const name = asText(brief(line.title));
  const trace = (uid, points, text, more) => ({
    uid: `${uid}-${line.number}`, name, x: points.map(([x]) => x), y: points.map(([, y]) => y), mode: "markers",
    opacity: isFaint && uid !== "diverged" ? 0.18 : 1,
    hovertemplate: `%{fullData.name}<br>${text}<extra></extra>`, ...more,
  });
  const [low, high] = range?.map((end) => (chart.is_log ? 10 ** end : end)) ?? [-Infinity, Infinity];
  const marks = (places) => places.map((x) => [x, Math.min(high, Math.max(low, heightAt(line.points, x)))]);
  const color = colour(line.number);
  const traces = [
    trace("curve", chart.axis === "minutes" ? withGaps(line) : line.points, `${chart.axis} %{x:,.6~r}: %{y:.5~g}`, {
      mode: line.points.length < 3 ? "lines+markers" : "lines",
      line: { color, width: 1.6, dash: line.isDiverged ? "dot" : "solid" },
    }),
  ];
  if (line.resumes.length) {
    const marker = { color, symbol: "diamond-open", size: 9, line: { width: 2 } };
    traces.push(trace("resume", marks(line.resumes), `resumed after ${chart.axis} %{x:,.6~r}`, { marker, cliponaxis: false }));
  }
  if (line.diverged_at !== null) {
    const marker = { color: RED, symbol: "x", size: 10 };
    const text = `NaN or infinite from ${chart.axis} %{x:,.6~r}`;
    traces.push(trace("diverged", marks([line.diverged_at]), text, { marker, cliponaxis: false }));
  }
  return traces;
}

// Each line also has a `title`, a `number` that gives its colour, and perhaps `isDiverged`.
function draw(element, chart, lines) {
  const range = scaleOf(chart, lines);
  const axis = { automargin: true, gridcolor: "rgba(136,136,136,.2)", zeroline: false, ticklabelstandoff: 3 };
  const span = lines.flatMap((line) => line.points.map(([, y]) => Math.log10(y)));
  const decades = range ? range[1] - range[0] : Math.max(...span) - Math.min(...span);
  const logTicks = decades > 4 ? { exponentformat: "power" } : decades > 0.7 && { tickformat: "~g", dtick: decades > 3 ? 1 : "D2" };
  const layout = {
    margin: { l: 48, r: 14, t: 10, b: 40 },
    font: { family: "system-ui, sans-serif", size: 11, color: "#888" },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    showlegend: false,
    hovermode: "closest",
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    xaxis: { ...axis, nticks: 7, exponentformat: "SI", title: { text: chart.axis, standoff: 4 } },
    yaxis: { ...axis, exponentformat: "e", range, ...(chart.is_log && { type: "log", minorloglabels: "complete", ...logTicks }) },
  };
  // The first lines lie on top. Among many, only they stand out.
  const isFaint = (line, index) => line.isDiverged || (lines.length > 2 * COLOURS.length && index >= COLOURS.length);
  const traces = lines.map((line, index) => tracesOf(chart, line, range, lines.length > 1 && isFaint(line, index))).reverse().flat();
  return Plotly.react(element, traces, layout, { displayModeBar: false, responsive: true, showTips: false });
}

const plots = [...document.querySelectorAll(".plot")];
