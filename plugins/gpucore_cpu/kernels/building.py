"""From a kernel's tree to machine code."""

from collections.abc import Sequence

import attrs
import llvmlite.binding as llvm

from gpucore.plugin import tree
from gpucore_cpu.kernels import maths
from gpucore_cpu.kernels.frame import Built
from gpucore_cpu.kernels.private import Demotions
from gpucore_cpu.kernels.schedule import SIGNATURE
from gpucore_cpu.kernels.survey import Survey
from gpucore_cpu.kernels.translation import Job, Translation
from gpucore_cpu.kernels.variants import Traits, Variant
from gpucore_cpu.native import Form, machine

_MAX_RETRIED = 5000  # instructions; a longer kernel takes too long to write several times
# Rough weights, which pick the faster variant for sparse products, searches, scans and transposes on Zen 5.
_LOOP_TURNS, _MATHS_COST, _SCATTERED_COST, _MARGIN = 8, 40, 16, 0.7
_SCALAR_SHARE = 0.3  # about the least of its instructions that a kernel keeps with no masks to see to


def _translate(job: Job) -> Translation:
    count = -1
    while count != job.demotions.count:
        count, translation = job.demotions.count, Translation(job)
    return translation


def _best_translation(job: Job, others: Sequence[Variant]) -> Translation:
    """The job's own, unless its gathers and scatters make another variant look much faster."""
    best = _translate(job)
    for variant in others:
        if _might_gain(best, variant):
            demotions = Demotions() if variant.width == 1 else job.demotions
            other = _translate(attrs.evolve(job, variant=variant, demotions=demotions, carried={}))
            best = other if _cost(other) < _MARGIN * _cost(best) else best
    tallied = best.tallies.choose(best.accessed)
    return _translate(attrs.evolve(best.job, tallied=tallied)) if tallied else best


def _might_gain(translation: Translation, variant: Variant) -> bool:
    """Whether a variant is worth the time to translate."""
    if not _scattered(translation) or translation.code.size() > _MAX_RETRIED:
        return False
    if variant.width == 1:
        return _SCALAR_SHARE * _instructions(translation) < _MARGIN * _cost(translation)
    return variant.transposed or variant.width in translation.lanes.divisors


def build(kernel: tree.Function, traits: Traits, variants: Sequence[Variant], form: Form) -> Built:
    translation = _best_translation(Job(kernel, traits, Survey(kernel), variants[0], form), variants[1:])
    blocks, reporter, tallies = translation.code.blocks, translation.reporter, translation.tallies
    target = machine.target_machine(form)
    # A context of its own, since one keeps every constant that it has ever seen.
    with llvm.create_context() as context, llvm.parse_assembly(translation.code.module(SIGNATURE), context) as module:
        module.link_in(llvm.parse_assembly(maths.module(translation.builtins.maths), context))
        module.triple, module.data_layout = target.triple, str(target.target_data)
        for function in module.functions:
            if function.name in translation.builtins.maths:
                function.linkage = "internal"
        module.verify()
        _optimise(module, target)
        code = target.emit_object(module)
    return Built(
        variant=translation.schedule.variant,
        code=code,
        context_bytes=translation.context_bytes,
        barriers=any(block.barrier for block in blocks),
        instructions=None if any(block.depth for block in blocks) else translation.code.size(),
        scatters=bool(_scattered(translation)),
        formats=tuple(reporter.formats),
        sites=tuple(reporter.sites),
        tallied=tuple(map(list(tallies.arrays).index, tallies.chosen)),
        granule=reporter.granule,
    )


def _scattered(translation: Translation) -> int:
    return sum(block.scattered * _LOOP_TURNS**block.depth for block in translation.code.blocks)


def _instructions(translation: Translation) -> int:
    return sum(
        (_MATHS_COST if "@gpucore." in each.text else 1) * _LOOP_TURNS**block.depth
        for block in translation.code.blocks
        for each in block.body
    )


def _cost(translation: Translation) -> float:
    """A guess at a thread's time, in scalar instructions."""
    return _instructions(translation) / translation.lanes.width + _SCATTERED_COST * _scattered(translation)


def _optimise(module: llvm.ModuleRef, target: llvm.TargetMachine) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    passes = llvm.create_pass_builder(target, options)
    manager = passes.getModulePassManager()
    manager.run(module, passes)
    llvm.newpassmanagers.NewPassManager._dispose(manager)  # its own `close` reaches another base's, which frees nothing
    manager.detach()
