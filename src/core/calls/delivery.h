/* A delivery is the calls that take one creation to the backend. */
#pragma once

#include "calls/creation.h"

/* It ends the creation, perhaps at once. The creation must be on no queue. */
void delivery_start(struct core_creation *creation);
/* Those that wait for a ticket try again now. */
void deliveries_resume(struct core *core);
