/* Runs every test of the write buffer. */
#include "rig.h"

int main(void)
{
    return run_write_tests() + run_read_tests() + run_link_tests() + run_random_tests() != 0;
}
