# Every build compiles these. Only the one that ./run sets up links them with libFuzzer.
fuzzing = '-fsanitize=fuzzer-no-link' in get_option('c_args')

fuzzers = {
  'replies': {
    'sources': files('fake_journal.c', 'fake_server.c', 'plausible.c', '../lab/relay/decode.c'),
    'objects': nfs_library.extract_objects(nfs_protocol_sources),
    'dependencies': nfs_internals,
  },
  'records': {'dependencies': [nfs_internals, nfs_backend]},
  'tls': {'dependencies': [nfs_internals, nfs_backend]},
  'source': {'dependencies': cli_parsers},
  'options': {'dependencies': cli_parsers},
}

if gssapi.found()
  fuzzers += {'kerberos': {'dependencies': [nfs_internals, nfs_backend]}}
endif

foreach name, fuzzer : fuzzers
  build_target(
    'fuzz_' + name,
    'fuzz_@0@.c'.format(name),
    fuzzer.get('sources', []),
    target_type: fuzzing ? 'executable' : 'static_library',
    objects: fuzzing ? fuzzer.get('objects', []) : [],
    link_args: fuzzing ? '-fsanitize=fuzzer' : [],
    dependencies: fuzzer['dependencies'],
  )
endforeach
