"use strict";
const MAX_LINES = 1500; // More would hide the blocks. Pointing at one still shows its neighbours.
const [find, found, tip] = ["find", "found", "tip"].map((id) => document.getElementById(id));
const blocks = [...document.querySelectorAll(".block")];
const reads = (block) => block.dataset.reads.split(" ").filter(Boolean).map((id) => document.getElementById(id));
const neighbours = new Map(blocks.map((block) => [block, reads(block)]));
for (const block of blocks) for (const source of reads(block)) neighbours.get(source).push(block);

function drawLines() {
  for (const section of document.querySelectorAll("section")) {
    const origin = section.getBoundingClientRect();
    const curves = new Map();
    for (const block of section.querySelectorAll(".block")) {
      for (const source of reads(block).filter((other) => other.parentNode !== block.parentNode)) {
        const [from, to] = [source, block].map((end) => end.parentNode.getBoundingClientRect());
        const [x1, x2] = [from, to].map((box) => box.left + box.width / 2 - origin.left);
        const [y1, y2] = [from.bottom - origin.top, to.top - origin.top];
        // A line that skips rows bows out, so that it is not taken for one that passes through them.
        const skips = source.closest(".row").nextElementSibling !== block.closest(".row");
        const bow = skips ? Math.min(origin.width / 2, 200 + (y2 - y1) / 2) * (x1 < x2 ? -1 : 1) : 0;
        curves.set(`M${x1} ${y1}C${x1 + bow} ${y1 + 22} ${x2 + bow} ${y2 - 22} ${x2} ${y2}`, skips);
      }
    }
    for (const path of section.querySelectorAll("path")) {
      const own = [...curves.keys()].filter((curve) => curves.get(curve) === path.matches(".skipping"));
      path.setAttribute("d", own.length <= MAX_LINES ? own.join("") : "");
    }
  }
}

function explain(event) {
  const block = event.target.closest(".block");
  for (const other of document.querySelectorAll(".near")) other.classList.remove("near");
  tip.hidden = !block;
  if (!block) return;
  for (const other of neighbours.get(block)) other.classList.add("near");
  tip.textContent = [block.dataset.name, block.dataset.detail, block.dataset.work].filter(Boolean).join("\n");
  tip.style.left = "0";
  const box = block.getBoundingClientRect();
  const fitsBelow = box.bottom + tip.offsetHeight + 12 < innerHeight;
  tip.style.left = `${Math.max(4, Math.min(box.left, innerWidth - tip.offsetWidth - 24))}px`;
  tip.style.top = `${fitsBelow ? box.bottom + 6 : box.top - tip.offsetHeight - 6}px`;
}

function filter() {
  const wanted = find.value.trim().toLowerCase();
  const text = (block) => `${block.textContent}\n${block.dataset.name}\n${block.dataset.detail}`.toLowerCase();
  const matches = blocks.filter((block) => !block.classList.toggle("faded", !text(block).includes(wanted)));
  found.textContent = wanted ? `${matches.length} found` : "";
  if (wanted && matches.length) matches[0].scrollIntoView({ block: "center" });
}

for (const button of document.querySelectorAll("button")) {
  button.addEventListener("click", () => {
    find.value = find.value === button.textContent ? "" : button.textContent;
    filter();
  });
}
find.addEventListener("input", filter);
document.body.addEventListener("mouseover", explain);
document.body.addEventListener("focusin", explain);
addEventListener("resize", drawLines);
drawLines();
