//! Yields the frames of a pcap or pcapng stream as soon as each is whole, holding one read's worth at a time.
//!
//! Taking frames never reads, so a caller can flush its output before the one call that may block.

use std::io::{self, Read};

use flate2::read::MultiGzDecoder;
use pcap_parser::traits::PcapNGPacketBlock;
use pcap_parser::{Block, EPB_MAGIC, IDB_MAGIC, InterfaceDescriptionBlock, OptionCode, SHB_MAGIC, SPB_MAGIC};

use super::item::Stamp;

/// Small enough that frames are still in the cache when they are parsed.
const READ_BYTES: usize = 256 << 10;
/// A longer record is taken for damage. The largest frames, those of BIG TCP, have 512 KiB.
const RECORD_BYTES_MAX: usize = 8 << 20;
/// A section with more is taken for damage.
const INTERFACES_MAX: usize = 1 << 16;
const NANOS_PER_SECOND: u64 = 1_000_000_000;

pub struct Frame<'a> {
    pub stamp: Stamp,
    pub link_type: u16,
    pub data: &'a [u8],
    /// What the snap length cut off.
    pub cut_len: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum CaptureError {
    #[error("it is empty, and no pcap or pcapng capture")]
    Empty,
    #[error("it is not a pcap or pcapng capture")]
    NotACapture,
    #[error("it is compressed with {0}; decompress it, as with `{0} -dc FILE | corelay dissect -`")]
    Compressed(&'static str),
    #[error("the capture is truncated after frame {0}")]
    Truncated(u64),
    #[error("the capture is damaged after frame {0}: {1}")]
    Damaged(u64, &'static str),
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(Clone, Copy)]
struct Interface {
    link_type: u16,
    ticks_per_second: u64,
    offset_seconds: i64,
    snap_len: u32,
}

#[derive(Clone, Copy)]
enum Format {
    Unknown,
    Pcap { interface: Interface, is_modified: bool },
    PcapNg,
}

pub struct Capture<'a> {
    input: Box<dyn Read + 'a>,
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    records: Records,
}

struct Records {
    format: Format,
    is_big_endian: bool,
    interfaces: Vec<Interface>,
    last: Stamp,
}

impl<'a> Capture<'a> {
    /// Reads as far as the magic number.
    pub fn open(mut input: Box<dyn Read + 'a>) -> Result<Self, CaptureError> {
        let mut magic = read_magic(&mut input)?;
        if magic.starts_with(&[0x1f, 0x8b]) {
            input = Box::new(MultiGzDecoder::new(io::Cursor::new(magic).chain(input)));
            magic = read_magic(&mut input)?;
        }
        match magic[..] {
            [] => return Err(CaptureError::Empty),
            [0x0a, 0x0d, 0x0d, 0x0a]
            | [0xa1, 0xb2, 0xc3, 0xd4]
            | [0xa1, 0xb2, 0x3c, 0x4d]
            | [0xd4, 0xc3, 0xb2, 0xa1]
            | [0x4d, 0x3c, 0xb2, 0xa1]
            | [0x34, 0xcd, 0xb2, 0xa1] => {}
            [0x28, 0xb5, 0x2f, 0xfd] => return Err(CaptureError::Compressed("zstd")),
            [0x04, 0x22, 0x4d, 0x18] => return Err(CaptureError::Compressed("lz4")),
            [0xfd, b'7', b'z', b'X'] => return Err(CaptureError::Compressed("xz")),
            [b'B', b'Z', b'h', _] => return Err(CaptureError::Compressed("bzip2")),
            _ => return Err(CaptureError::NotACapture),
        }
        let (end, mut buffer) = (magic.len(), magic);
        buffer.resize(READ_BYTES, 0);
        let records =
            Records { format: Format::Unknown, is_big_endian: false, interfaces: Vec::new(), last: Stamp::default() };
        Ok(Self { input, buffer, start: 0, end, records })
    }

    /// Waits for more input. Returns false at a clean end.
    pub fn fill(&mut self) -> Result<bool, CaptureError> {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.end == self.buffer.len() {
            self.buffer.resize(self.end * 2, 0);
        }
        let truncated = CaptureError::Truncated(self.records.last.frame);
        loop {
            return match self.input.read(&mut self.buffer[self.end..]) {
                Ok(0) if self.end == 0 => Ok(false),
                Ok(0) => Err(truncated),
                Ok(len) => {
                    self.end += len;
                    Ok(true)
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(truncated),
                Err(error) => Err(error.into()),
            };
        }
    }

    /// Whether the last read took all that had come, so that the next may block.
    pub fn has_caught_up(&self) -> bool {
        self.end < self.buffer.len()
    }

    /// Hands over every whole frame that has been read.
    pub fn drain(&mut self, mut handle: impl FnMut(&Frame<'_>)) -> Result<(), CaptureError> {
        loop {
            let input = &self.buffer[self.start..self.end];
            let last_frame = self.records.last.frame;
            let damaged = |why| CaptureError::Damaged(last_frame, why);
            let len = self.records.len_of_next(input).map_err(damaged)?;
            let Some(record) = len.and_then(|len| input.get(..len)) else { return Ok(()) };
            self.start += record.len();
            if let Some(frame) = self.records.read(record).map_err(damaged)? {
                handle(&frame);
            }
        }
    }
}

fn read_magic(input: &mut dyn Read) -> io::Result<Vec<u8>> {
    let mut magic = Vec::new();
    input.take(4).read_to_end(&mut magic)?;
    Ok(magic)
}

impl Records {
    fn word(&self, input: &[u8], at: usize) -> Option<u32> {
        let bytes = *input.get(at..)?.first_chunk()?;
        Some(if self.is_big_endian { u32::from_be_bytes(bytes) } else { u32::from_le_bytes(bytes) })
    }

    /// `None` until enough has come to tell.
    fn len_of_next(&mut self, input: &[u8]) -> Result<Option<usize>, &'static str> {
        let Some(head) = input.first_chunk::<12>() else { return Ok(None) };
        let is_section = head[..4] == SHB_MAGIC.to_le_bytes();
        let len = match self.format {
            Format::Pcap { is_modified, .. } => {
                self.word(head, 8).unwrap_or_default() as usize + if is_modified { 24 } else { 16 }
            }
            Format::Unknown if !is_section => 24,
            _ => {
                if is_section {
                    (self.format, self.is_big_endian) = (Format::PcapNg, head[8] == 0x1a);
                }
                let len = self.word(head, 4).filter(|len| *len >= 12 && len % 4 == 0);
                len.ok_or("a block has an impossible length")? as usize
            }
        };
        if len > RECORD_BYTES_MAX { Err("a record claims more than 8 MiB") } else { Ok(Some(len)) }
    }

    fn read<'r>(&mut self, record: &'r [u8]) -> Result<Option<Frame<'r>>, &'static str> {
        match self.format {
            Format::Unknown => {
                let (_, header) = pcap_parser::parse_pcap_header(record).map_err(|_| "its header is unreadable")?;
                let ticks_per_second = if header.is_nanosecond_precision() { NANOS_PER_SECOND } else { 1_000_000 };
                // The upper bits of the link type describe the frame check sequence.
                let link_type = header.network.0 as u16;
                let interface = Interface { link_type, ticks_per_second, offset_seconds: 0, snap_len: header.snaplen };
                self.is_big_endian = header.is_bigendian();
                self.format = Format::Pcap { interface, is_modified: header.is_modified_format() };
                Ok(None)
            }
            Format::Pcap { interface, is_modified } => {
                let parsed = match (is_modified, self.is_big_endian) {
                    (true, _) => pcap_parser::parse_pcap_frame_modified(record),
                    (false, true) => pcap_parser::parse_pcap_frame_be(record),
                    (false, false) => pcap_parser::parse_pcap_frame(record),
                };
                let (_, packet) = parsed.map_err(|_| "a record is unreadable")?;
                let ticks = u64::from(packet.ts_sec) * interface.ticks_per_second + u64::from(packet.ts_usec);
                Ok(Some(self.frame(interface, Some(ticks), packet.data, packet.origlen)))
            }
            Format::PcapNg => self.read_block(record),
        }
    }

    fn read_block<'r>(&mut self, record: &'r [u8]) -> Result<Option<Frame<'r>>, &'static str> {
        if self.word(record, 4) != self.word(record, record.len() - 4) {
            return Err("a block's two lengths differ");
        } else if !matches!(self.word(record, 0), Some(SHB_MAGIC | IDB_MAGIC | EPB_MAGIC | SPB_MAGIC)) {
            return Ok(None);
        }
        let parsed =
            if self.is_big_endian { pcap_parser::parse_block_be(record) } else { pcap_parser::parse_block_le(record) };
        let interface = |id: u32| self.interfaces.get(id as usize).copied().ok_or("a packet names no known interface");
        match parsed.map_err(|_| "a block is unreadable")?.1 {
            Block::SectionHeader(_) => self.interfaces.clear(),
            Block::InterfaceDescription(_) if self.interfaces.len() == INTERFACES_MAX => {
                return Err("a section has too many interfaces");
            }
            Block::InterfaceDescription(block) => self.interfaces.push(Interface::new(&block, self.is_big_endian)?),
            Block::EnhancedPacket(packet) => {
                let ticks = u64::from(packet.ts_high) << 32 | u64::from(packet.ts_low);
                let data = &packet.data[..packet.packet_data().len()];
                return Ok(Some(self.frame(interface(packet.if_id)?, Some(ticks), data, packet.origlen)));
            }
            Block::SimplePacket(packet) => {
                let interface = interface(0)?;
                let snap_len = if interface.snap_len == 0 { usize::MAX } else { interface.snap_len as usize };
                let data = &packet.data[..packet.packet_data().len().min(snap_len)];
                return Ok(Some(self.frame(interface, None, data, packet.origlen)));
            }
            _ => {}
        }
        Ok(None)
    }

    /// A frame without a time gets that of the one before.
    fn frame<'r>(&mut self, interface: Interface, ticks: Option<u64>, data: &'r [u8], full_len: u32) -> Frame<'r> {
        let time_ns = ticks.map_or(self.last.time_ns, |ticks| interface.time_ns(ticks));
        self.last = Stamp { frame: self.last.frame + 1, time_ns };
        let cut_len = (full_len as usize).saturating_sub(data.len());
        Frame { stamp: self.last, link_type: interface.link_type, data, cut_len }
    }
}

impl Interface {
    /// The resolution and offset are read here, since `pcap_parser` refuses powers of two and ignores the byte order.
    fn new(block: &InterfaceDescriptionBlock<'_>, is_big_endian: bool) -> Result<Self, &'static str> {
        let option = |code| block.options.iter().find(|option| option.code == code).map(|option| option.value());
        let resolution = option(OptionCode::IfTsresol).and_then(|value| value.first().copied()).unwrap_or(6);
        let base: u64 = if resolution & 0x80 == 0 { 10 } else { 2 };
        let ticks_per_second = base.checked_pow(u32::from(resolution & 0x7f)).ok_or("a clock is impossibly fine")?;
        let offset = option(OptionCode::IfTsoffset).and_then(|value| value.first_chunk().copied()).unwrap_or_default();
        let offset_seconds = if is_big_endian { i64::from_be_bytes(offset) } else { i64::from_le_bytes(offset) };
        Ok(Self { link_type: block.linktype.0 as u16, ticks_per_second, offset_seconds, snap_len: block.snaplen })
    }

    /// Never negative, so that two times can be subtracted.
    fn time_ns(&self, ticks: u64) -> i64 {
        let nanos = match self.ticks_per_second {
            1_000_000 => i128::from(ticks) * 1000,
            NANOS_PER_SECOND => i128::from(ticks),
            rate => i128::from(ticks) * i128::from(NANOS_PER_SECOND) / i128::from(rate),
        };
        (nanos + i128::from(self.offset_seconds) * i128::from(NANOS_PER_SECOND)).clamp(0, i64::MAX.into()) as i64
    }
}
