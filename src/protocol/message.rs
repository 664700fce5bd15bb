//! A published message, kept in the form in which it is delivered.

/// `PUB <subject><tail>` leaves as `MSG <subject> <sid><tail>`, so a delivery copies the tail in one piece.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Message<'a> {
    pub subject: &'a [u8],
    /// `[ <reply>][ <header size>] <size>\r\n<headers><payload>\r\n`, with single spaces.
    pub tail: &'a [u8],
    pub shape: Shape,
}

/// Where the parts of a tail lie.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Shape {
    pub reply_len: u32,
    /// 0 for a message without headers.
    pub header_len: u32,
    /// Headers and payload together.
    pub body_len: u32,
}

impl<'a> Message<'a> {
    /// Builds a message whose tail lives in `buffer`.
    pub fn compose(subject: &'a [u8], reply: &[u8], headers: &[u8], payload: &[u8], buffer: &'a mut Vec<u8>) -> Self {
        buffer.clear();
        let shape = Self::append_tail(reply, headers, payload, buffer);
        Self { subject, tail: buffer, shape }
    }

    #[inline]
    pub fn append_tail(reply: &[u8], headers: &[u8], payload: &[u8], buffer: &mut Vec<u8>) -> Shape {
        let body_len = (headers.len() + payload.len()) as u32;
        let shape = Shape { reply_len: reply.len() as u32, header_len: headers.len() as u32, body_len };
        Self::append_line_end(reply, shape, buffer);
        if !headers.is_empty() {
            buffer.extend_from_slice(headers);
        }
        buffer.extend_from_slice(payload);
        buffer.extend_from_slice(b"\r\n");
        shape
    }

    /// Appends the part of a tail that comes before the body.
    #[inline(always)]
    pub(super) fn append_line_end(reply: &[u8], shape: Shape, buffer: &mut Vec<u8>) {
        let mut argument = |text: &[u8]| {
            buffer.push(b' ');
            buffer.extend_from_slice(text);
        };
        if !reply.is_empty() {
            argument(reply);
        }
        if shape.header_len != 0 {
            argument(itoa::Buffer::new().format(shape.header_len).as_bytes());
        }
        argument(itoa::Buffer::new().format(shape.body_len).as_bytes());
        buffer.extend_from_slice(b"\r\n");
    }

    /// Empty if no answer is wanted.
    #[inline]
    pub fn reply(&self) -> &'a [u8] {
        &self.tail[1..][..self.shape.reply_len as usize]
    }

    #[inline]
    pub fn has_headers(&self) -> bool {
        self.shape.header_len != 0
    }

    /// Headers and payload together.
    #[inline]
    pub fn body(&self) -> &'a [u8] {
        let end = self.tail.len() - 2;
        &self.tail[end - self.shape.body_len as usize..end]
    }

    /// Empty if it has none.
    #[inline]
    pub fn headers(&self) -> &'a [u8] {
        &self.body()[..self.shape.header_len as usize]
    }

    #[inline]
    pub fn payload(&self) -> &'a [u8] {
        &self.body()[self.shape.header_len as usize..]
    }

    /// The reply and sizes, each after a space.
    pub fn arguments(&self) -> &'a [u8] {
        &self.tail[..self.tail.len() - self.shape.body_len as usize - 4]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_composed_message_gives_its_parts_back() {
        let mut buffer = Vec::new();
        let message = Message::compose(b"a", b"back", b"HEAD", b"hi", &mut buffer);
        assert_eq!(message.tail, b" back 4 6\r\nHEADhi\r\n");
        assert_eq!([message.reply(), message.payload(), message.arguments()], [&b"back"[..], b"hi", b" back 4 6"]);
        assert_eq!(Message::compose(b"a", b"", b"", b"", &mut buffer).tail, b" 0\r\n\r\n");
    }
}
