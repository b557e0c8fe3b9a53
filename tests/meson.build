cmocka = dependency('cmocka', required: false)
if cmocka.found()
  foreach part : ['core', 'buffer', 'local', 'nfs', 'nfs4', 'cli']
    subdir('unit' / part)
  endforeach
endif
subdir('lab')
subdir('bench')
subdir('fuzz')
