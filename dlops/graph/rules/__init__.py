"""Every rule, in the order in which they apply. A new fusion is one function, and one line here."""

from dlops.graph.nodes import Graph
from dlops.graph.rules import (
    absorb,
    attention,
    backward,
    epilogues,
    fold,
    means,
    recognise,
    simplify,
    video,
)
from dlops.graph.rules.regions import fuse_pointwise, nest_concats
from dlops.graph.rules.rewriting import Rule, rewrite

_SIMPLIFY: tuple[Rule, ...] = (
    simplify.drop_identities,
    simplify.evaluate_constants,
    simplify.merge_views,
    simplify.simplify_operands,
    simplify.unflatten_matmul,
)
# A phase runs until none of its rules applies. Patterns are recognised before a layer can take a
# piece of one, and weights are folded before an epilogue ends their layer.
PHASES: tuple[tuple[Rule, ...], ...] = (
    (),
    (
        recognise.recognise_activations,
        recognise.recognise_norms,
        recognise.recognise_unit_vectors,
        recognise.recognise_instance_norm,
        recognise.regroup_norms,
        recognise.recognise_upsample,
        recognise.drop_softmax_shift,
        recognise.scale_softmax,
        attention.recognise_attention,
        video.restack,
        video.recognise_replication,
        video.join_upsamples,
        backward.keep_sums_wide,
        backward.sum_before_views,
        backward.join_gradients,
        backward.apply_before_broadcasting,
    ),
    (
        fold.fold_batch_norm,
        fold.fold_batch_norm_into_parts,
        fold.fold_scales,
        absorb.absorb_pad,
        absorb.absorb_upsample,
        absorb.absorb_history,
        absorb.absorb_pixel_shuffle,
        video.trim_taps,
        video.convolve_frames,
        recognise.delay_widening,
        recognise.narrow_layers,
        epilogues.join_weight,
        epilogues.join_bias,
        epilogues.keep_bias_wide,
        epilogues.join_residual,
        epilogues.join_activation,
        epilogues.sink_permutes,
        epilogues.unpermute_norm,
        epilogues.sink_activation,
        backward.join_channel_sum,
    ),
    (
        fold.fold_batch_norm_forward,
        fold.pad_channels,
        means.pool_small_means,
        means.add_up_short_means,
        epilogues.apply_before_reshaping,
        epilogues.spell_hardswish,
        backward.spell_channel_sum,
        backward.narrow_weight_gradient,
    ),
    (epilogues.join_statistics,),
)


def for_whole_runs(graph: Graph) -> Graph:
    """Before `optimise`, for a graph that will run whole. These forms tile badly."""
    return rewrite(
        graph,
        (
            *_SIMPLIFY,
            video.fill_history,
            video.join_upsamples,
            video.repeat_first_frame,
            video.pad_before_upsampling,
        ),
    )


def optimise(graph: Graph) -> Graph:
    """A graph of the same meaning that takes fewer passes over memory."""
    for rules in PHASES:
        graph = rewrite(graph, _SIMPLIFY + rules)
    return fuse_pointwise(nest_concats(graph))
