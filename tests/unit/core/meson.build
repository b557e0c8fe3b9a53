core_harness = declare_dependency(
  link_whole: static_library(
    'core_harness',
    files(
      'harness/fiber.c',
      'harness/files.c',
      'harness/kernel.c',
      'harness/lies.c',
      'harness/model_changes.c',
      'harness/model_data.c',
      'harness/model_names.c',
      'harness/model_tree_answers.c',
      'harness/model_tree_server.c',
      'harness/model_trees.c',
      'harness/model_ways.c',
      'harness/paths.c',
      'harness/programs.c',
      'harness/serve.c',
      'harness/serve_page.c',
      'harness/server.c',
      'harness/store.c',
      'harness/world.c',
    ),
    dependencies: base,
  ),
  link_args: '-Wl,--wrap=log_at',
  dependencies: [core, buffer_backend, base],
)
core_suite = static_library('core_suite', 'suite.c', dependencies: [base, cmocka])

foreach topic : [
  'backlog',
  'calls',
  'changes',
  'cleanups',
  'eager_deletes',
  'early_answers',
  'freshness',
  'kept_listings',
  'new_trees',
  'open_files',
  'passes',
  'ranges',
  'removal_guard',
  'rights',
  'sharing',
  'stale_names',
  'tree_failures',
  'tree_order',
  'walks',
  'window',
  'xattrs',
]
  test(
    'core_' + topic,
    executable(
      'test_' + topic,
      'test_' + topic + '.c',
      link_with: core_suite,
      dependencies: [core_harness, cmocka],
    ),
    suite: 'core',
    timeout: 300,
  )
endforeach

simulation = executable(
  'simulation',
  'simulation.c',
  'tree_workload.c',
  'workload.c',
  dependencies: core_harness,
)
test(
  'core_simulation_eager',
  simulation,
  args: ['--eager', '1', '200'],
  suite: 'core',
  timeout: 600,
)
test(
  'core_simulation',
  simulation,
  args: ['1', get_option('b_sanitize') == 'none' ? '800' : '500'],
  suite: 'core',
  timeout: 600,
)
