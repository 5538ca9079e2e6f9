/** What the browser keeps: the gallery, and each tab's unsent request. */

/** @import { Reference, Work } from "./types.js" */

const VERSION = 1;
const FIELDS_KEY = "emu-gen.fields.1";
const TAB_KEY = "emu-gen.tab";
const TAB_LIFETIME_MS = 30 * 24 * 3600 * 1000;

/** Unique, and in order of time. `crypto.randomUUID` is missing on plain HTTP. */
export function newId(time = Date.now()) {
  return `${time.toString(36).padStart(9, "0")}-${Math.random().toString(36).slice(2, 10)}`;
}

/** @type {Promise<IDBDatabase> | undefined} */
let database;

/** @returns {Promise<IDBDatabase>} */
function open() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("emu-gen", VERSION);
    request.onupgradeneeded = () => {
      request.result.createObjectStore("works", { keyPath: "id" });
      request.result.createObjectStore("references"); // by the id of a tab
    };
    request.onerror = () => reject(request.error);
    request.onsuccess = () => {
      const forget = () => {
        request.result.close();
        database = undefined;
      };
      request.result.onversionchange = forget;
      request.result.onclose = forget;
      resolve(request.result);
    };
  });
}

/**
 * Resolves once the transaction is committed, since a full disk shows only then.
 * @template T
 * @param {"works" | "references"} name
 * @param {IDBTransactionMode} mode
 * @param {(store: IDBObjectStore) => T} use
 * @returns {Promise<T>}
 */
async function transact(name, mode, use) {
  database ??= open();
  const transaction = (await database).transaction(name, mode);
  const requests = use(transaction.objectStore(name));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(requests);
    transaction.onabort = () => reject(transaction.error);
  });
}

// Each work is a record of its own, so tabs cannot overwrite each other's.
const otherTabs = new BroadcastChannel("emu-gen.works");

/** @returns {Promise<Work[]>} */
export async function loadWorks() {
  return (await transact("works", "readonly", (store) => store.getAll())).result;
}

/** @typedef {(changes: Map<string, Work | undefined>) => void} Watcher */
/** @type {Watcher | undefined} */
let watcher;

/** @param {Watcher} changed It is told of every change, in this tab or in another. */
export function watchWorks(changed) {
  watcher = changed;
  otherTabs.onmessage = async (/** @type {MessageEvent<string[]>} */ { data: ids }) => {
    const reads = await transact("works", "readonly", (store) => ids.map((id) => store.get(id)));
    changed(new Map(ids.map((id, index) => [id, reads[index]?.result])));
  };
}

/** @param {[string, Work | undefined][]} changes */
function announce(changes) {
  watcher?.(new Map(changes));
  otherTabs.postMessage(changes.map(([id]) => id));
}

/** @param {Work[]} works */
export async function saveWorks(works) {
  await transact("works", "readwrite", (store) => works.map((work) => store.put(work)));
  announce(works.map((work) => [work.id, work]));
}

/**
 * Does nothing if the work has been deleted.
 * @param {Work} work
 */
export async function updateWork(work) {
  const stored = await transact("works", "readwrite", (store) => {
    const count = store.count(work.id);
    count.onsuccess = () => count.result && store.put(work);
    return count;
  });
  if (stored.result) announce([[work.id, work]]);
}

/** @param {string[]} ids */
export async function deleteWorks(ids) {
  await transact("works", "readwrite", (store) => ids.map((id) => store.delete(id)));
  announce(ids.map((id) => [id, undefined]));
}

/**
 * A reloaded tab gets its own fields back, and a new tab those that were typed last.
 * @returns {Record<string, string>}
 */
export function loadFields() {
  try {
    const kept = sessionStorage.getItem(FIELDS_KEY) ?? localStorage.getItem(FIELDS_KEY);
    return JSON.parse(kept ?? "{}");
  } catch {
    return {}; // The browser blocks storage. The gallery says so.
  }
}

/** @param {Record<string, string>} fields */
export function saveFields(fields) {
  try {
    sessionStorage.setItem(FIELDS_KEY, JSON.stringify(fields));
    localStorage.setItem(FIELDS_KEY, JSON.stringify(fields));
  } catch {
    // The form still works, and only a reload empties it.
  }
}

function tabId() {
  const id = sessionStorage.getItem(TAB_KEY) ?? newId();
  sessionStorage.setItem(TAB_KEY, id);
  return id;
}

/**
 * This tab's references. Those of tabs that were opened a month ago are deleted.
 * @returns {Promise<Reference[]>}
 */
export async function loadReferences() {
  const kept = await transact("references", "readonly", (store) => store.get(tabId()));
  const old = IDBKeyRange.upperBound(newId(Date.now() - TAB_LIFETIME_MS));
  await transact("references", "readwrite", (store) => store.delete(old));
  return kept.result ?? [];
}

/** @param {Reference[]} references */
export async function saveReferences(references) {
  await transact("references", "readwrite", (store) => store.put(references, tabId()));
}
