//! KMIP's TTLV encoding. Each item has a tag of three bytes, a type, a length, and a value that is padded to eight
//! bytes.

const HEAD_BYTES: usize = 8;
const STRUCTURE: u8 = 1;
const INTEGER: u8 = 2;
const ENUMERATION: u8 = 5;
const TEXT: u8 = 7;
const BYTES: u8 = 8;
/// The first byte of every tag that the standard defines.
const STANDARD: u8 = 0x42;

/// The last two bytes of a tag.
pub type Tag = u16;

fn item(tag: Tag, kind: u8, value: &[u8]) -> Vec<u8> {
    let length = u32::try_from(value.len()).unwrap_or(u32::MAX);
    let mut bytes = [&[STANDARD][..], &tag.to_be_bytes(), &[kind], &length.to_be_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(8), 0);
    bytes
}

pub fn structure(tag: Tag, fields: &[Vec<u8>]) -> Vec<u8> {
    item(tag, STRUCTURE, &fields.concat())
}

pub fn integer(tag: Tag, value: u32) -> Vec<u8> {
    item(tag, INTEGER, &value.to_be_bytes())
}

pub fn enumeration(tag: Tag, value: u32) -> Vec<u8> {
    item(tag, ENUMERATION, &value.to_be_bytes())
}

pub fn text(tag: Tag, value: &str) -> Vec<u8> {
    item(tag, TEXT, value.as_bytes())
}

pub fn bytes(tag: Tag, value: &[u8]) -> Vec<u8> {
    item(tag, BYTES, value)
}

/// Returns the length of the value that follows an item's header.
pub fn length_after(head: [u8; HEAD_BYTES]) -> usize {
    let [.., a, b, c, d] = head;
    u32::from_be_bytes([a, b, c, d]) as usize
}

/// The encoded value of an item. The value of a structure is a sequence of further items.
#[derive(Clone, Copy)]
pub struct Items<'a>(pub &'a [u8]);

impl Items<'_> {
    /// Returns the values of all items with this tag. The iteration stops at an item that is cut short.
    pub fn all(self, tag: Tag) -> impl Iterator<Item = Self> {
        let mut rest = self.0;
        let items = std::iter::from_fn(move || {
            let (head, after) = rest.split_first_chunk::<HEAD_BYTES>()?;
            let value = after.get(..length_after(*head))?;
            rest = after.get(value.len().next_multiple_of(8)..).unwrap_or_default();
            Some((head, Self(value)))
        });
        items.filter(move |(head, _)| head[0] == STANDARD && head[1..3] == tag.to_be_bytes()).map(|(_, value)| value)
    }

    /// Follows the tags in `path` through nested structures, and returns the value at the end.
    pub fn at(self, path: &[Tag]) -> Option<Self> {
        let mut items = self;
        for tag in path {
            items = items.all(*tag).next()?;
        }
        Some(items)
    }

    pub fn number(self, tag: Tag) -> Option<u32> {
        self.at(&[tag])?.0.try_into().ok().map(u32::from_be_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ttlv_message_is_padded_and_can_be_read_back_unless_it_is_truncated() {
        let message = structure(1, &[text(2, "abc"), integer(3, 8)]);
        assert_eq!(hex::encode(&message[..24]), "420001010000002042000207000000036162630000000000");
        let fields = Items(&message).at(&[1]).unwrap();
        assert_eq!((fields.at(&[2]).unwrap().0, fields.number(3), fields.number(2)), (&b"abc"[..], Some(8), None));
        assert!((0..message.len()).all(|end| Items(&message[..end]).at(&[1]).is_none()));
    }
}
