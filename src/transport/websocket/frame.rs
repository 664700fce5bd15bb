//! Writes frames, masked or not.

pub const MASKED: u8 = 0x80;

/// Whether frames are masked. Only a client's are, and it may agree with the server to do without.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Masking {
    #[default]
    Off,
    On,
}

/// A frame whose header has been written, and whose payload is being appended.
pub struct OpenFrame {
    payload_at: usize,
    mask: Option<[u8; 4]>,
}

impl OpenFrame {
    pub fn begin(first: u8, len: usize, masking: Masking, wire: &mut Vec<u8>) -> Self {
        let flag = if masking == Masking::On { MASKED } else { 0 };
        match len {
            ..=125 => wire.extend_from_slice(&[first, flag | len as u8]),
            126..=0xffff => wire.extend_from_slice(&[first, flag | 126, (len >> 8) as u8, len as u8]),
            _ => {
                wire.extend_from_slice(&[first, flag | 127]);
                wire.extend_from_slice(&(len as u64).to_be_bytes());
            }
        }
        let mask = (masking == Masking::On).then(random_bytes);
        wire.extend(mask.iter().flatten());
        Self { payload_at: wire.len(), mask }
    }

    pub fn finish(self, wire: &mut [u8]) {
        if let Some(mask) = self.mask {
            apply_mask(&mut wire[self.payload_at..], mask);
        }
    }
}

pub fn push_frame(first: u8, payload: &[u8], masking: Masking, wire: &mut Vec<u8>) {
    let frame = OpenFrame::begin(first, payload.len(), masking, wire);
    wire.extend_from_slice(payload);
    frame.finish(wire);
}

/// Masks `payload`, or unmasks it.
pub fn apply_mask(payload: &mut [u8], mask: [u8; 4]) {
    let (words, rest) = payload.as_chunks_mut();
    let word_mask = u32::from_ne_bytes(mask);
    words.iter_mut().for_each(|word| *word = (u32::from_ne_bytes(*word) ^ word_mask).to_ne_bytes());
    rest.iter_mut().zip(mask).for_each(|(byte, mask)| *byte ^= mask);
}

/// RFC 6455 section 10.3 wants masks that no publisher can predict.
pub fn random_bytes<const LEN: usize>() -> [u8; LEN] {
    let mut bytes = [0; LEN];
    aws_lc_rs::rand::fill(&mut bytes).expect("the system has randomness");
    bytes
}
