//! A socket that never blocks, with or without TLS.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};

use rustls::ServerConnection;

use crate::transport::{HelloFilter, RECORD_HEADER_BYTES, record_len};

pub struct Stream {
    socket: TcpStream,
    tls: Option<Box<ServerConnection>>,
    /// The record of the handshake that is being read.
    record: Vec<u8>,
    filter: HelloFilter,
}

impl Stream {
    pub fn new(socket: TcpStream, tls: Option<ServerConnection>) -> Self {
        Self { socket, tls: tls.map(Box::new), record: Vec::new(), filter: HelloFilter::default() }
    }

    /// `Interrupted` means that TLS has made progress, and has no text yet.
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return self.socket.read(buffer) };
        match tls.reader().read(buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            outcome => return outcome,
        }
        // A peer that takes none of the handshake is not read either, so nothing piles up for it.
        send_records(tls, &mut self.socket)?;
        if tls.is_handshaking() {
            read_record(&mut self.socket, &mut self.record)?;
            let mut passed = Vec::new();
            let record = std::mem::take(&mut self.record);
            self.filter.pass(&record, tls.protocol_version(), &mut passed).map_err(io::Error::other)?;
            let mut passed = &passed[..];
            while !passed.is_empty() && tls.read_tls(&mut passed)? > 0 {
                process_records(tls, &mut self.socket)?;
            }
        } else if tls.read_tls(&mut self.socket)? == 0 {
            return Ok(0);
        } else {
            process_records(tls, &mut self.socket)?;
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

/// Reads to the end of the record that `record` begins, and no further. After `WouldBlock`, call it again.
fn read_record(socket: &mut TcpStream, record: &mut Vec<u8>) -> io::Result<()> {
    loop {
        let len = record_len(record).map_err(|_| ErrorKind::InvalidData)?.unwrap_or(RECORD_HEADER_BYTES);
        if record.len() == len {
            return Ok(());
        }
        if socket.take((len - record.len()) as u64).read_to_end(record)? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
    }
}

fn process_records(tls: &mut ServerConnection, socket: &mut TcpStream) -> io::Result<()> {
    let Err(error) = tls.process_new_packets() else { return Ok(()) };
    // The alert tells the peer why.
    _ = send_records(tls, socket);
    Err(io::Error::other(error))
}

fn send_records(tls: &mut ServerConnection, socket: &mut TcpStream) -> io::Result<()> {
    while tls.wants_write() {
        tls.write_tls(socket)?;
    }
    Ok(())
}
