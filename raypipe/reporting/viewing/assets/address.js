// The reader's place, kept after the # of the page's address. Going back fires `hashchange`.

const address = {
  read: () => Object.fromEntries(new URLSearchParams(location.hash.slice(1))),
  with(changes) {
    const entries = Object.entries({ ...address.read(), ...changes }).filter(([, value]) => value !== "");
    return `#${new URLSearchParams(entries)}`;
  },
  push(changes) {
    if (address.with(changes) !== location.hash) history.pushState(null, "", address.with(changes));
  },
  replace: (changes) => history.replaceState(null, "", address.with(changes)),
};
