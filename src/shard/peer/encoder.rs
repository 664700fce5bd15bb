//! Spells a delivery in the client protocol. `PUB <subject><tail>` leaves as `MSG <subject> <sid><tail>`.

use crate::base::short_bytes;
use crate::protocol::Message;
use crate::shard::conn::buffers::Buffers;
use crate::shard::conn::output::Output;

/// Writes a whole `MSG` whose sid fits in one word with its space, and returns the room that is left.
#[inline(always)]
pub fn write_msg<'a>(
    room: &'a mut [u8],
    subject: &[u8],
    (sid, sid_len): (&[u8; 8], usize),
    tail: &[u8],
) -> &'a mut [u8] {
    let (name, room) = room.split_at_mut("MSG ".len());
    name.copy_from_slice(b"MSG ");
    let (subject_room, room) = room.split_at_mut(subject.len());
    short_bytes::copy(subject_room, subject);
    // The tail is long enough to cover the sid's padding.
    room[..sid.len()].copy_from_slice(sid);
    let (tail_room, room) = room[sid_len..].split_at_mut(tail.len());
    short_bytes::copy(tail_room, tail);
    room
}

/// Appends all of any delivery but its tail, which the caller may copy or refer to.
#[inline]
pub fn push_head(output: &mut Output, message: &Message<'_>, sid: &[u8], buffers: &mut Buffers) {
    let name: &[u8] = if message.has_headers() { b"HMSG " } else { b"MSG " };
    for part in [name, message.subject, b" ", sid] {
        output.push(part, buffers);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shard::subscriptions::Sid;

    #[test]
    fn both_ways_spell_the_shortest_message_alike_for_every_sid_that_fits_a_word() {
        let mut tail = Vec::new();
        let message = Message::compose(b"a", b"", b"", b"", &mut tail);
        for len in 1..=7 {
            let (sid, mut output, mut buffers) = (Sid::new(&b"1234567"[..len]), Output::default(), Buffers::default());
            push_head(&mut output, &message, sid.bytes(), &mut buffers);
            output.push(message.tail, &mut buffers);
            let expected = [b"MSG a ", sid.bytes(), b" 0\r\n\r\n"].concat();
            assert_eq!(output.slices().collect::<Vec<_>>().concat(), expected);

            let mut room = vec![0; expected.len()];
            assert!(write_msg(&mut room, message.subject, sid.spaced(), message.tail).is_empty());
            assert_eq!(room, expected);
        }
    }
}
