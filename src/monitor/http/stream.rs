//! A socket that never blocks, with or without TLS.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};

use rustls::ServerConnection;

pub struct Stream {
    pub socket: TcpStream,
    pub tls: Option<Box<ServerConnection>>,
}

impl Stream {
    /// `Interrupted` means that TLS has made progress, and has no text yet.
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return self.socket.read(buffer) };
        match tls.reader().read(buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            outcome => return outcome,
        }
        // A peer that takes none of the handshake is not read either, so nothing piles up for it.
        send_records(tls, &mut self.socket)?;
        if tls.read_tls(&mut self.socket)? == 0 {
            return Ok(0);
        }
        if let Err(error) = tls.process_new_packets() {
            // The alert tells the peer why.
            _ = send_records(tls, &mut self.socket);
            return Err(io::Error::other(error));
        }
        Err(ErrorKind::Interrupted.into())
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return self.socket.write(bytes) };
        send_records(tls, &mut self.socket)?;
        tls.writer().write(bytes)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.tls.as_mut().map_or(Ok(()), |tls| send_records(tls, &mut self.socket))
    }

    /// From here on, reads give the socket's own bytes.
    pub fn end_output(&mut self) {
        if let Some(mut tls) = self.tls.take() {
            tls.send_close_notify();
            _ = send_records(&mut tls, &mut self.socket);
        }
        _ = self.socket.shutdown(Shutdown::Write);
    }
}

fn send_records(tls: &mut ServerConnection, socket: &mut TcpStream) -> io::Result<()> {
    while tls.wants_write() {
        tls.write_tls(socket)?;
    }
    Ok(())
}
