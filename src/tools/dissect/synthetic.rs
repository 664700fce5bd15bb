//! Builds captures for tests and fuzzers, byte by byte and with no code of the reader's.

use std::net::{IpAddr, SocketAddr};

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const ACK: u8 = 0x10;
pub const CLIENT: usize = 0;
pub const SERVER: usize = 1;
pub const RAW_IP: u16 = 101;
/// The time of a capture's first frame. Frames follow a millisecond apart.
pub const START_SECONDS: u32 = 1_700_000_000;

/// One connection. Its packets are IP packets.
#[derive(Clone)]
pub struct Wire {
    pub ends: [SocketAddr; 2],
    /// The next sequence number of each end.
    pub seqs: [u32; 2],
}

impl Wire {
    pub fn new(client: &str, server: &str) -> Self {
        Self { ends: [client, server].map(|end| end.parse().expect("an address")), seqs: [1000, 5_000_000] }
    }

    pub fn handshake(&self) -> Vec<Vec<u8>> {
        let syn = |end: usize, flags| self.packet(end, self.seqs[end].wrapping_sub(1), flags, b"");
        vec![syn(CLIENT, SYN), syn(SERVER, SYN | ACK), self.packet(CLIENT, self.seqs[CLIENT], ACK, b"")]
    }

    pub fn send(&mut self, end: usize, data: impl AsRef<[u8]>) -> Vec<u8> {
        let packet = self.packet(end, self.seqs[end], ACK, data.as_ref());
        self.seqs[end] = self.seqs[end].wrapping_add(data.as_ref().len() as u32);
        packet
    }

    pub fn packet(&self, end: usize, seq: u32, flags: u8, data: &[u8]) -> Vec<u8> {
        let (source, destination) = (self.ends[end], self.ends[1 - end]);
        let ports = [source.port(), destination.port()].map(u16::to_be_bytes).concat();
        let numbers = [seq, self.seqs[1 - end]].map(u32::to_be_bytes).concat();
        let tcp = [&ports[..], &numbers, &[0x50, flags, 0xff, 0xff, 0, 0, 0, 0], data].concat();
        match (source.ip(), destination.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let len = (20 + tcp.len() as u16).to_be_bytes();
                [&[0x45, 0][..], &len, &[0, 1, 0, 0, 64, 6, 0, 0], &from.octets(), &to.octets(), &tcp].concat()
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let len = (tcp.len() as u16).to_be_bytes();
                [&[0x60, 0, 0, 0][..], &len, &[6, 64], &from.octets(), &to.octets(), &tcp].concat()
            }
            _ => unreachable!("both ends have one IP version"),
        }
    }
}

pub fn pcap(link_type: u16, snap_len: usize, frames: &[Vec<u8>]) -> Vec<u8> {
    let mut file = [0xa1b2_c3d4, 0x0004_0002, 0, 0, snap_len as u32, link_type.into()].map(u32::to_le_bytes).concat();
    for (index, frame) in (0..).zip(frames) {
        let kept = &frame[..frame.len().min(snap_len)];
        let header = [START_SECONDS + index / 1000, index % 1000 * 1000, kept.len() as u32, frame.len() as u32];
        file.extend_from_slice(header.map(u32::to_le_bytes).as_flattened());
        file.extend_from_slice(kept);
    }
    file
}
