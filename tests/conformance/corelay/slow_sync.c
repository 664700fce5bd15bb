/* Preloaded into a broker, this makes its disk slow: each fdatasync takes 200 ms longer while the file `slow` exists. */
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <unistd.h>

int fdatasync(int file) {
  if (access("slow", F_OK) == 0) usleep(200000);
  return syscall(SYS_fdatasync, file);
}
