//! Finds the TCP segment in a frame, without its padding, and with the length that it had on the wire.
//!
//! Checksums are not checked: a capture on the sending host sees packets before the network card fills them in.

use std::collections::VecDeque;
use std::net::IpAddr;

use etherparse::defrag::IpDefragBuf;
use etherparse::{IpFragOffset, IpNumber, Ipv6ExtensionSlice, LaxIpSlice, LenSource, TcpSlice};

use crate::tools::dissect::capture::Frame;
use crate::tools::dissect::item::Endpoint;

/// Fragmented datagrams, of up to 64 KiB, that are put together at once. The oldest makes way, and shows as a gap.
const DATAGRAMS_MAX: usize = 64;
/// Linux's own limit. After it an id may belong to another datagram.
const FRAGMENT_LIFE_NS: i64 = 30_000_000_000;

pub struct Segment<'a> {
    pub source: Endpoint,
    pub destination: Endpoint,
    pub seq: u32,
    pub ack: Option<u32>,
    pub is_syn: bool,
    pub is_fin: bool,
    pub is_reset: bool,
    pub data: &'a [u8],
    /// The bytes after `data` that the snap length cut off.
    pub cut_len: usize,
}

impl Segment<'_> {
    /// Whether it adds nothing to its direction's stream.
    pub fn is_empty(&self) -> bool {
        self.data.is_empty() && self.cut_len == 0 && !self.is_fin
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unread {
    /// Another protocol, or a fragment that completes nothing.
    NoSegment,
    UnknownLink(u16),
    HeadersCut,
}

struct Datagram {
    key: (IpAddr, IpAddr, u32),
    began_ns: i64,
    pieces: IpDefragBuf,
}

#[derive(Default)]
pub struct Packets {
    fragmented: VecDeque<Datagram>,
    completed: Vec<u8>,
}

impl Packets {
    pub fn segment<'a>(&'a mut self, frame: &Frame<'a>) -> Result<Segment<'a>, Unread> {
        let unreadable = if frame.cut_len > 0 { Unread::HeadersCut } else { Unread::NoSegment };
        let packet = network_layer(frame.link_type, frame.data)?;
        let (ip, _) = LaxIpSlice::from_slice(packet).map_err(|_| unreadable)?;
        let payload = ip.payload();
        if payload.ip_number != IpNumber::TCP {
            return Err(Unread::NoSegment);
        }
        let cut_len = match &ip {
            LaxIpSlice::Ipv4(ip) if payload.incomplete => usize::from(ip.header().total_len()) - packet.len(),
            LaxIpSlice::Ipv6(ip) if payload.incomplete => usize::from(ip.header().payload_length()) + 40 - packet.len(),
            // Segmentation offload leaves the length at zero, and the packet is then as long as its frame.
            _ if payload.len_source == LenSource::Slice => frame.cut_len,
            _ => 0,
        };
        let bytes = match payload.fragmented {
            false => payload.payload,
            true if cut_len > 0 => return Err(Unread::HeadersCut),
            true => self.defragment(&ip, frame.stamp.time_ns).ok_or(Unread::NoSegment)?,
        };
        let tcp = TcpSlice::from_slice(bytes).map_err(|_| unreadable)?;
        Ok(Segment {
            source: Endpoint { ip: ip.source_addr(), port: tcp.source_port() },
            destination: Endpoint { ip: ip.destination_addr(), port: tcp.destination_port() },
            seq: tcp.sequence_number(),
            ack: tcp.ack().then(|| tcp.acknowledgment_number()),
            is_syn: tcp.syn(),
            is_fin: tcp.fin(),
            is_reset: tcp.rst(),
            data: tcp.payload(),
            cut_len,
        })
    }

    #[cold]
    fn defragment(&mut self, ip: &LaxIpSlice<'_>, now_ns: i64) -> Option<&[u8]> {
        let (id, offset, has_more) = fragment_header(ip)?;
        let key = (ip.source_addr(), ip.destination_addr(), id);
        self.fragmented.retain(|datagram| now_ns - datagram.began_ns < FRAGMENT_LIFE_NS);
        let at = self.fragmented.iter().position(|datagram| datagram.key == key).unwrap_or_else(|| {
            if self.fragmented.len() == DATAGRAMS_MAX {
                self.fragmented.pop_front();
            }
            let pieces = IpDefragBuf::new(IpNumber::TCP, Vec::new(), Vec::new());
            self.fragmented.push_back(Datagram { key, began_ns: now_ns, pieces });
            self.fragmented.len() - 1
        });
        let pieces = &mut self.fragmented[at].pieces;
        pieces.add(offset, has_more, ip.payload().payload).ok()?;
        if !pieces.is_complete() {
            return None;
        }
        self.completed = self.fragmented.remove(at)?.pieces.take_bufs().0;
        Some(&self.completed)
    }
}

/// The datagram's id, the fragment's place in it, and whether more follow.
fn fragment_header(ip: &LaxIpSlice<'_>) -> Option<(u32, IpFragOffset, bool)> {
    match ip {
        LaxIpSlice::Ipv4(ip) => {
            let header = ip.header();
            Some((header.identification().into(), header.fragments_offset(), header.more_fragments()))
        }
        LaxIpSlice::Ipv6(ip) => ip.extensions().clone().into_iter().find_map(|extension| match extension {
            Ipv6ExtensionSlice::Fragment(it) => Some((it.identification(), it.fragment_offset(), it.more_fragments())),
            _ => None,
        }),
    }
}

/// The IP packet in a frame. The numbers are tcpdump.org's link types.
fn network_layer(link_type: u16, frame: &[u8]) -> Result<&[u8], Unread> {
    let packet = match link_type {
        // Ethernet, and the two versions of Linux's cooked capture.
        1 => past_tags(frame, 12, 14),
        113 => past_tags(frame, 14, 16),
        276 => past_tags(frame, 0, 20),
        // BSD's loopback. Its address family differs by system and byte order, and the IP version says the same.
        0 | 108 => frame.get(4..),
        // Raw IP.
        12 | 14 | 101 | 228 | 229 => Some(frame),
        _ => return Err(Unread::UnknownLink(link_type)),
    };
    packet.ok_or(Unread::NoSegment)
}

fn past_tags(frame: &[u8], mut type_at: usize, mut payload_at: usize) -> Option<&[u8]> {
    loop {
        match u16::from_be_bytes(*frame.get(type_at..)?.first_chunk()?) {
            0x0800 | 0x86dd => return frame.get(payload_at..),
            0x8100 | 0x88a8 | 0x9100 => (type_at, payload_at) = (payload_at + 2, payload_at + 4),
            _ => return None,
        }
    }
}
