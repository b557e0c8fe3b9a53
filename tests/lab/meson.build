executable('slow-link', 'relay/control.c', 'relay/decode.c', 'relay/link.c', 'relay/rules.c')
executable('window', 'window.c', dependencies: [dependency('fuse3'), threads])
