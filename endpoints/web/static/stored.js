// What the browser keeps. Where it refuses to, the page works on and forgets at a reload.

// Servers under different prefixes share an origin, and so their storage.
export const fullName = (name) => `tortie ${location.pathname} ${name}`;

function store(area) {
  return {
    get(name) {
      try {
        return JSON.parse(window[area].getItem(fullName(name)));
      } catch {
        return null;
      }
    },
    set(name, value) {
      try {
        window[area].setItem(fullName(name), JSON.stringify(value));
      } catch {
        // Storage is blocked, or full.
      }
    },
  };
}

export const forTab = store("sessionStorage");
export const forDevice = store("localStorage");
