"""The rules across settings. To add one, write a function from a spec to diagnostics, and list it here."""

from compilespec.spec.rules import axes, dependencies, devices, fusion, glow, options, profiles, selectors

# With a model, its own checks explain an unknown name better. These then report only what those do not.
GUESSES = (selectors.stray_ops,)
RULES = (
    selectors.names,
    selectors.redundancy,
    fusion.ranges,
    dependencies.without_effect,
    dependencies.unbounded_metric,
    dependencies.unbounded_checks,
    dependencies.skipping_without_mask,
    dependencies.contradictions,
    dependencies.int8_in_16_bits,
    dependencies.overridden_everywhere,
    options.of_their_class,
    devices.device_lists,
    devices.replica_counts,
    profiles.repeats,
    profiles.input_sets,
    axes.order,
    axes.names,
    glow.device_settings,
    glow.true_weights,
    glow.counted_differently,
)
