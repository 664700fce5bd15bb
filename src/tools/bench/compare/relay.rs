//! The bare relay: one read and one write for each sink, and no parsing. It shows what sockets alone cost on this
//! machine, with ordinary system calls.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener};

const BUFFER_BYTES: usize = 256 << 10;

/// Accepts `sinks` connections and then a source, and copies the source to each sink until it closes. With `spin` it
/// polls the source instead of sleeping.
pub fn run(port: u16, sinks: usize, spin: bool) -> io::Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
    // The generator connects without waiting for a greeting, so all of its connections may have to queue.
    socket2::SockRef::from(&listener).listen(i32::MAX)?;
    let mut sinks = listener.incoming().take(sinks).collect::<io::Result<Vec<_>>>()?;
    sinks.iter().try_for_each(|sink| sink.set_nodelay(true))?;
    let (mut source, _) = listener.accept()?;
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        if spin {
            await_input(&source)?;
        }
        match source.read(&mut buffer)? {
            0 => return Ok(()),
            len => sinks.iter_mut().try_for_each(|sink| sink.write_all(&buffer[..len]))?,
        }
    }
}

/// Spins on `poll`, which unlike a read does not take the socket's lock and so does not hold up the sender.
fn await_input(source: &std::net::TcpStream) -> io::Result<()> {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    while rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(source, PollFlags::IN)], Some(&Timespec::default())))?
        == 0
    {}
    Ok(())
}
