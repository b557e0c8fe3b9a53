options_page = meson.project_source_root() / 'docs' / 'options.md'
foreach name : ['source', 'options', 'option_docs']
  test(
    name,
    executable(
      'test_' + name,
      'test_' + name + '.c',
      dependencies: [cli_parsers, cmocka],
    ),
    env: {'OPTIONS_PAGE': options_page},
    suite: 'cli',
  )
endforeach
