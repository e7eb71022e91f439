// The page is complete without this script, which adds a readout, highlighting, enlarging and a choice of step.
"use strict";

const make = (name, properties) => Object.assign(document.createElement(name), properties);
const readout = document.body.appendChild(make("div", { id: "readout", hidden: true }));

for (const chart of document.querySelectorAll("svg[data-axis]")) {
  const [left, right, lastStep] = JSON.parse(chart.dataset.axis);
  chart.addEventListener("pointermove", (event) => {
    const box = chart.getBoundingClientRect();
    const x = ((event.clientX - box.left) / box.width) * chart.viewBox.baseVal.width;
    const step = ((x - left) / (right - left)) * lastStep;
    const nearer = (a, b) => (Math.abs(b[0] - step) < Math.abs(a[0] - step) ? b : a);
    const rows = [...chart.querySelectorAll("g[data-points]")].slice(0, 16).map((line) => {
      const [at, value] = JSON.parse(line.dataset.points).reduce(nearer);
      const row = make("div");
      row.append(make("span", { className: line.classList[0], textContent: "● " }), line.dataset.label + ": ");
      row.append(make("b", { textContent: value }), " at step " + at.toLocaleString("en"));
      return row;
    });
    readout.replaceChildren(...rows);
    readout.hidden = !rows.length;
    readout.style.left = Math.max(0, Math.min(event.clientX + 14, innerWidth - readout.offsetWidth - 20)) + "px";
    readout.style.top = Math.max(0, Math.min(event.clientY + 14, innerHeight - readout.offsetHeight - 4)) + "px";
  });
  chart.addEventListener("pointerleave", () => (readout.hidden = true));
}

for (const run of document.querySelectorAll(".run")) {
  const highlight = (on) => {
    for (const line of document.querySelectorAll("g[data-pen]")) {
      line.classList.toggle("dimmed", on && line.dataset.pen !== run.dataset.pen);
    }
  };
  run.closest("tr").addEventListener("pointerenter", () => highlight(true));
  run.closest("tr").addEventListener("pointerleave", () => highlight(false));
}

for (const image of document.querySelectorAll(".card img")) {
  image.addEventListener("click", () => {
    image.closest(".card").classList.toggle("enlarged");
    image.scrollIntoView({ block: "nearest" });
  });
}

for (const gallery of document.querySelectorAll(".gallery")) {
  const panels = [...gallery.querySelectorAll("section")];
  const buttons = panels.map((panel) => {
    const heading = panel.querySelector("h4");
    heading.hidden = true;
    return make("button", { textContent: heading.textContent, onclick: () => show(panel) });
  });
  const show = (chosen) => {
    for (const audio of gallery.querySelectorAll("audio")) audio.pause();
    panels.forEach((panel, index) => {
      panel.hidden = panel !== chosen;
      buttons[index].setAttribute("aria-pressed", panel === chosen);
    });
  };
  gallery.prepend(make("nav"));
  gallery.firstChild.append(...buttons);
  show(gallery.querySelector("[data-opened]"));
}
