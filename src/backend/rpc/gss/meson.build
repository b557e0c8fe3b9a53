if gssapi.found()
  gss_sources = files('context.c', 'finder.c', 'sources.c', 'ticket.c', 'users.c')
else
  gss_sources = files('no_kerberos.c')
endif
