// Where the reader is in a job's report: its `graph`, `size`, `tab` and `node`. Every view follows
// this one value, and the address's query mirrors it, so a reload and a link come back to it.

export function createPlace() {
  const [path, query] = location.hash.split(/\?(.*)/s);
  const values = new URLSearchParams(query);
  let watchers = [];
  return {
    get: (key) => values.get(key),

    // Null removes a key.
    set(changes) {
      for (const [key, value] of Object.entries(changes)) {
        if (value === null) values.delete(key);
        else values.set(key, value);
      }
      for (const watcher of watchers) watcher(changes);
      history.replaceState(null, "", values.size ? `${path}?${values}` : path);
    },

    // Calls `follow` with the key's value, now and whenever it is set.
    watch(key, follow) {
      watchers.push((changes) => key in changes && follow(values.get(key)));
      follow(values.get(key));
    },

    forgetWatchers: () => (watchers = []),
  };
}
