executable('slow-link', 'relay/control.c', 'relay/decode.c', 'relay/link.c', 'relay/rules.c')
