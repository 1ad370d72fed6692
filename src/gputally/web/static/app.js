// The theme, later parts, refreshing, copying and values under the pointer. Pages work without it.
"use strict";

const root = document.documentElement;
const announce = (name) => document.dispatchEvent(new Event(name));

try {
  if (localStorage.theme) root.dataset.theme = localStorage.theme;
} catch {} // Storage may be switched off.

function switchTheme() {
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || preferred) === "dark" ? "light" : "dark";
  announce("redraw");
  try {
    localStorage.theme = root.dataset.theme;
  } catch {}
}

async function fetchPage(url) {
  const reply = await fetch(url);
  return new DOMParser().parseFromString(await reply.text(), "text/html");
}

async function loadPart(place) {
  try {
    place.replaceChildren(...(await fetchPage(place.dataset.load)).body.children);
    announce("redraw");
  } catch {
    place.querySelector("a").textContent = "It could not be loaded. Open it on a page of its own.";
  }
  place.dataset.loaded = "";
}

async function refresh(live) {
  const form = live.querySelector(".filters");
  const edited = [...live.querySelectorAll("input")].some((each) => each.value !== each.defaultValue);
  // Somebody who is typing, or tabbing through the page, would lose their place.
  const busy = edited || (form && live.querySelector(":focus-visible"));
  const selecting = () => !getSelection().isCollapsed && live.contains(getSelection().anchorNode);
  if (document.hidden || busy || selecting()) return;
  const fresh = await fetchPage(location.href).then((page) => page.getElementById("live"), () => null);
  if (selecting()) return;
  if (fresh) {
    live.replaceChildren(...fresh.children);
  } else if (!live.querySelector(".lost")) {
    const banner = Object.assign(document.createElement("p"), {
      className: "banner bad lost",
      role: "alert",
      textContent: "This page could not be refreshed, so it shows the time given above. Reload it.",
    });
    live.firstElementChild.after(banner);
  }
}

async function copy(event) {
  const button = event.target.closest("[data-copy]");
  if (!button) return;
  const text = button.previousElementSibling;
  getSelection().selectAllChildren(text);
  // Without TLS a browser has only the older way.
  const copied = await navigator.clipboard?.writeText(text.textContent).then(() => true, () => false);
  button.textContent = copied || document.execCommand("copy") ? "Copied" : "Press Ctrl-C";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

function stepAt(place, x) {
  const { values, from, until, offset } = JSON.parse(place.dataset.steps);
  const box = place.getBoundingClientRect();
  const part = Math.min(Math.max((x - box.left) / box.width, 0), 1);
  const value = values[Math.round(part * (values.length - 1))] ?? "not measured";
  const time = from && new Date(1000 * (from + offset + part * (until - from))).toISOString();
  return time ? `${time.slice(0, 16).replace("T", " ")}: ${value}` : value;
}

// The value of the bar, cell or small chart under the pointer. A finger gets no `title`.
function showValue(event) {
  document.querySelector(".tip")?.remove();
  const place = event.target.closest?.("[data-steps], .fill[title], .fill[data-tip]");
  if (!place) return;
  if (place.title) {
    place.dataset.tip = place.title;
    place.removeAttribute("title");
  }
  const textContent = place.dataset.tip ?? stepAt(place, event.clientX);
  const tip = document.body.appendChild(Object.assign(document.createElement("p"), { className: "tip", textContent }));
  const left = Math.min(event.pageX - tip.offsetWidth / 2, root.clientWidth - tip.offsetWidth - 4);
  Object.assign(tip.style, { left: `${Math.max(4, left)}px`, top: `${event.pageY - tip.offsetHeight - 14}px` });
}

function closeMenus(event) {
  for (const menu of document.querySelectorAll("details.menu[open]")) {
    if (event.key === "Escape" || (event.type === "click" && !menu.contains(event.target))) {
      menu.open = false;
    }
  }
}

document.addEventListener("DOMContentLoaded", () => {
  document.getElementById("theme")?.addEventListener("click", switchTheme);
  document.querySelectorAll("[data-load]").forEach(loadPart);
  const live = document.querySelector("[data-refresh]");
  if (live) setInterval(refresh, 1000 * live.dataset.refresh, live);
});
document.addEventListener("click", copy);
document.addEventListener("pointermove", showValue);
document.addEventListener("pointerdown", showValue);
document.addEventListener("click", closeMenus);
document.addEventListener("keydown", closeMenus);
