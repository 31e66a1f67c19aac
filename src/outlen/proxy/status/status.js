// Keeps the status page current. A reload would lose the reader's place, and end on the browser's error page at the
// first restart, so it fetches the page and replaces the sections that have changed.
const EVERY_MS = 3000, HIDDEN_EVERY_MS = 30000, PATIENCE_MS = 5000;
const stale = document.getElementById("stale");
let stopping = false, width = innerWidth, timer;

// Returns the new page, or why there is none.
async function fetchPage() {
  try {
    const reply = await fetch(location.href, {signal: AbortSignal.timeout(PATIENCE_MS)});
    const text = await reply.text();
    stopping = reply.status === 503 && text.includes("shutting_down");
    if (reply.ok) {
      const page = new DOMParser().parseFromString(text, "text/html");
      if (page.getElementById("up")) return {page};
    }
    if (!stopping) return {problem: `This page cannot be fetched (HTTP ${reply.status}).`};
  } catch {}
  // Once it is stopping, outlen accepts no connection, so nothing more can be learnt from it.
  if (stopping) return {problem: "outlen was told to stop. It has stopped, or is finishing its last requests."};
  return {problem: "outlen cannot be reached. It may have stopped, or be finishing its last requests."};
}

function update(section, fresh) {
  const selection = getSelection();
  const selected = !selection.isCollapsed && selection.containsNode(section, true);
  const changed = section.innerHTML !== fresh.innerHTML;
  section.classList.toggle("held", selected && changed);
  if (selected || !changed) return;
  // The queue's section never shrinks, or what is below it would move with every request.
  if (section.id === "queue") section.style.minHeight = `${section.offsetHeight}px`;
  const tables = () => [...section.querySelectorAll(".table")], offsets = tables().map(table => table.scrollLeft);
  section.replaceChildren(...fresh.childNodes);
  tables().forEach((table, at) => table.scrollLeft = offsets[at]);
}

function show(page) {
  const sections = [...document.querySelectorAll("section")];
  // The first heading in the upper half of the window stays where it is, or else the section that fills that half.
  const above = sections.filter(section => section.getBoundingClientRect().top < innerHeight / 2);
  const anchor = above.find(section => section.getBoundingClientRect().top > -1) ?? above.at(-1) ?? sections[0];
  const before = anchor.getBoundingClientRect().top;
  for (const section of sections) update(section, page.getElementById(section.id));
  if (scrollY > 0) scrollBy(0, anchor.getBoundingClientRect().top - before);
  document.title = page.title;
  stale.dataset.time = page.getElementById("stale").dataset.time;
}

async function poll() {
  const {page, problem} = await fetchPage();
  stale.hidden = !problem;
  if (problem) {
    stale.textContent = `${problem} What you see is from ${stale.dataset.time}.`;
    document.title = document.querySelector("#up p").textContent = "This page is out of date.";
  } else {
    show(page);
  }
  clearTimeout(timer);
  timer = setTimeout(poll, document.hidden ? HIDDEN_EVERY_MS : EVERY_MS);
}

addEventListener("resize", () => {
  if (width !== innerWidth) document.getElementById("queue").style.minHeight = "";
  width = innerWidth;
});
document.addEventListener("visibilitychange", () => document.hidden || poll());
timer = setTimeout(poll, EVERY_MS);
