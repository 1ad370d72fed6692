// The theme, the parts that load later, and refreshing. Every page is readable without it.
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
  if (document.hidden || busy) return;
  const fresh = await fetchPage(location.href).then((page) => page.getElementById("live"), () => null);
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
  const menu = document.querySelector("aside nav");
  const current = menu?.querySelector("[aria-current]");
  if (current) menu.scrollLeft = current.offsetLeft - menu.clientWidth / 3;
  const live = document.querySelector("[data-refresh]");
  if (live) setInterval(refresh, 1000 * live.dataset.refresh, live);
});
document.addEventListener("click", closeMenus);
document.addEventListener("keydown", closeMenus);
