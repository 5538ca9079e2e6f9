"""The plan of `emu-gen train`: to learn the user's examples."""

from dataclasses import replace
from pathlib import Path

from emu_gen.model.placement import Placement
from emu_gen.options import ModelOptions
from emu_gen.training import samples, sequences, starting
from emu_gen.training.data import find_examples
from emu_gen.training.dataset import Dataset
from emu_gen.training.examples import DataSource, Example, faults_error
from emu_gen.training.options import TrainOptions, resolve
from emu_gen.training.processes import Processes
from emu_gen.training.run import RunPlan, inspect_base, place_base


def plan_fine_tuning(
    data: DataSource, folder: Path, model: ModelOptions, options: TrainOptions, processes: Processes
) -> RunPlan:
    placement = processes.together(lambda: place_base(model, options, processes))
    examples, faults = processes.together(lambda: _find_some(data))
    tasks = [one.task for one in examples]
    checkpoint = processes.together(lambda: inspect_base(model, tasks))
    options = processes.together(lambda: starting.adopt(options, checkpoint))
    dataset = Dataset(checkpoint, examples, options.area, processes)
    dataset.check(data.path, faults)
    own = checkpoint.settings.training
    h = processes.together(lambda: resolve(options, own, len(examples), processes.size))
    digests = dataset.picture_digests
    split = processes.together(lambda: starting.split(digests, checkpoint, options, h))
    paths, inputs = samples.paths_for(folder, h.samples), [p for e in examples for p in e.pictures]
    processes.on_first(lambda: samples.check_paths(paths, [one.path for one in inputs]))
    base = replace(model, model=model.model or checkpoint.name)
    words = sequences.known_words(checkpoint, examples)
    return RunPlan(
        model=base,
        checkpoint=checkpoint,
        placement=placement,
        hyperparameters=h,
        names=[one.name for one in examples],
        tasks=tasks,
        split=split,
        longest=dataset.longest,
        identity={"data": dataset.digest, "areas": {task: dataset.area_of(task) for task in tasks}},
        encode=lambda _: dataset.encode(Placement(placement.device, placement.dtype)),
        own_settings={"words": words} if words else {},
        sample_paths=paths,
        sample_requests=lambda order: samples.requests_for([examples[at] for at in order], h),
        save_samples=lambda requests, results, draw: samples.save(results, paths),
    )


def _find_some(data: DataSource) -> tuple[list[Example], list[str]]:
    examples, faults = find_examples(data)
    if not examples:
        raise faults_error(data.path, faults)
    return examples, faults
