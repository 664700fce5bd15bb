/* Preloaded into a broker, this stops it just before its next recvmsg, each time that the file `stop` is made. */
#define _GNU_SOURCE
#include <signal.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t recvmsg(int socket, struct msghdr *header, int flags) {
  if (unlink("stop") == 0) raise(SIGSTOP);
  return syscall(SYS_recvmsg, socket, header, flags);
}
