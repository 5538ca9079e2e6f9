// The files go to our own route unchanged, so every format works and a PNG keeps its codes.
const say = (text) => (props.message = new Option(text).innerHTML);

async function add(files) {
  const said = [];
  say("Uploading.");
  for (const file of files) {
    if ((props.value || []).length >= props.limit) {
      said.push(`${file.name} is left out: the limit is ${props.limit} references.`);
      continue;
    }
    try {
      const reply = await fetch("page/uploads", { method: "POST", body: file });
      const { name, notes, error } = await reply.json();
      if (name) props.value = [...(props.value || []), name];
      said.push(...(error ? [error.message] : notes).map((note) => `${file.name}: ${note}`));
    } catch {
      said.push(`${file.name} could not be uploaded.`);
    }
  }
  say(said.join("\n"));
}

element.addEventListener("change", (event) => {
  const files = [...event.target.files];
  event.target.value = ""; // so that the same file can be chosen again
  add(files);
});
element.addEventListener("dragover", (event) => event.preventDefault());
element.addEventListener("drop", (event) => {
  event.preventDefault();
  add([...event.dataTransfer.files]);
});
element.addEventListener("click", (event) => {
  const { remove } = event.target.dataset;
  if (remove === undefined) return;
  props.value = props.value.filter((_, index) => index !== Number(remove));
  say("");
});
