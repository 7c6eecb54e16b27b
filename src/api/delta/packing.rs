//! Rearranges an object's bytes, without loss, so that zstd does better on them.
//!
//! Most of the news in an endpoint is a UID, an address and a name's random part, spelt out as text between fields that never
//! change. zstd would pay for each place where the two alternate, and for each length that they change. So the digits are
//! moved to the end, in binary, and the lengths of protobuf's fields are left out. The rest is then nearly the same each time.
//!
//! The packed form is one value, followed by the digits in reverse order.

use prost::encoding::{decode_varint, encode_varint};

use crate::api::{Malformed, proto};

/// Begins printable text, with a mark for each word of digits.
const TEXT: u8 = 1;
/// Begins fields: each a tag, and then a varint or a value.
const MESSAGE: u8 = 2;
/// Begins a length and any bytes.
const RAW: u8 = 3;
/// Ends text or a message.
const END: u8 = 0;
/// Marks a decimal number under 1000. With a length added, it marks so many hexadecimal digits.
const DIGITS: u8 = 128;
/// A smaller number takes one byte.
const LARGE: u16 = 252;
const DEPTH_LIMIT: usize = 16;

/// For any bytes.
pub fn pack(bytes: &[u8]) -> Vec<u8> {
    let mut packer = Packer { shape: Vec::with_capacity(bytes.len()), digits: Vec::new() };
    packer.value(bytes, 0);
    packer.shape.extend(packer.digits.iter().rev());
    packer.shape
}

/// Gives the bytes that were packed.
pub fn unpack(packed: &[u8]) -> Result<Vec<u8>, Malformed> {
    let mut unpacker = Unpacker { packed, bytes: Vec::with_capacity(packed.len() * 2) };
    let is_whole = unpacker.value(0).is_some() && unpacker.packed.is_empty();
    is_whole.then_some(unpacker.bytes).ok_or_else(|| Malformed::new("a delta does not unpack"))
}

/// Whether it is fields that [`Unpacker`] would write again as they are.
fn is_message(bytes: &[u8]) -> bool {
    let size = prost::encoding::encoded_len_varint;
    proto::fields(bytes).all(|field| {
        field.is_ok_and(|proto::Field { number, value, raw }| match value {
            _ if !(1..16 << 20).contains(&number) => false,
            proto::Value::Varint(value) => raw.len() == size(number << 3) + size(value) && raw.len() < 10,
            proto::Value::Bytes(value) => raw.len() == size(number << 3) + size(value.len() as u64) + value.len(),
            proto::Value::Fixed => false,
        })
    })
}

fn hexadecimal(digit: u8) -> Option<u8> {
    match digit {
        b'0'..=b'9' => Some(digit - b'0'),
        b'a'..=b'f' => Some(digit - b'a' + 10),
        _ => None,
    }
}

struct Packer {
    shape: Vec<u8>,
    digits: Vec<u8>,
}

impl Packer {
    fn value(&mut self, bytes: &[u8], depth: usize) {
        if bytes.iter().all(|byte| (b' '..=b'~').contains(byte)) {
            self.shape.push(TEXT);
            bytes
                .chunk_by(|a, b| a.is_ascii_alphanumeric() == b.is_ascii_alphanumeric())
                .for_each(|word| self.word(word));
            self.shape.push(END);
        } else if depth < DEPTH_LIMIT && is_message(bytes) {
            self.shape.push(MESSAGE);
            for field in proto::fields(bytes).flatten() {
                let proto::Value::Bytes(value) = field.value else {
                    self.shape.extend_from_slice(field.raw);
                    continue;
                };
                encode_varint(field.number << 3 | 2, &mut self.shape);
                self.value(value, depth + 1);
            }
            self.shape.push(END);
        } else {
            self.shape.push(RAW);
            encode_varint(bytes.len() as u64, &mut self.shape);
            self.shape.extend_from_slice(bytes);
        }
    }

    fn word(&mut self, word: &[u8]) {
        if word.len() < 4 && word.iter().all(u8::is_ascii_digit) && (word.len() == 1 || word[0] != b'0') {
            let number = word.iter().fold(0, |number, digit| number * 10 + u16::from(digit - b'0'));
            self.shape.push(DIGITS);
            self.digits.extend((number >= LARGE).then_some((LARGE + (number >> 8)) as u8));
            self.digits.push(number as u8);
        } else if (4..128).contains(&word.len()) && word.iter().all(|&digit| hexadecimal(digit).is_some()) {
            let byte = |pair: &[u8]| pair.iter().fold(0, |byte, &digit| byte << 4 | hexadecimal(digit).unwrap_or(0));
            self.shape.push(DIGITS + word.len() as u8);
            self.digits.extend(word.chunks(2).map(byte));
        } else {
            self.shape.extend_from_slice(word);
        }
    }
}

struct Unpacker<'a> {
    packed: &'a [u8],
    bytes: Vec<u8>,
}

impl Unpacker<'_> {
    fn value(&mut self, depth: usize) -> Option<()> {
        match *self.packed.split_off_first()? {
            TEXT => self.text(),
            MESSAGE if depth < DEPTH_LIMIT => self.message(depth),
            RAW => {
                let length = decode_varint(&mut self.packed).ok()?.try_into().ok()?;
                self.bytes.extend_from_slice(self.packed.split_off(..length)?);
                Some(())
            }
            _ => None,
        }
    }

    fn message(&mut self, depth: usize) -> Option<()> {
        loop {
            let tag = decode_varint(&mut self.packed).ok()?;
            if tag == u64::from(END) {
                return Some(());
            }
            encode_varint(tag, &mut self.bytes);
            if tag & 7 == 0 {
                encode_varint(decode_varint(&mut self.packed).ok()?, &mut self.bytes);
                continue;
            }
            let start = self.bytes.len();
            self.value(depth + 1)?;
            let end = self.bytes.len();
            encode_varint((end - start) as u64, &mut self.bytes);
            let length_size = self.bytes.len() - end;
            self.bytes[start..].rotate_right(length_size);
        }
    }

    fn text(&mut self) -> Option<()> {
        loop {
            match *self.packed.split_off_first()? {
                END => return Some(()),
                DIGITS => {
                    let mut number = u16::from(*self.packed.split_off_last()?);
                    if number >= LARGE {
                        number = (number - LARGE) << 8 | u16::from(*self.packed.split_off_last()?);
                    }
                    let places = [100, 10, 1].into_iter().filter(|&place| number >= place || place == 1);
                    self.bytes.extend(places.map(|place| b'0' + (number / place % 10) as u8));
                }
                mark if mark > DIGITS => {
                    for left in (1..=mark - DIGITS).rev().step_by(2) {
                        let byte = *self.packed.split_off_last()?;
                        let pair = [byte >> 4, byte & 15].map(|digit| b"0123456789abcdef"[usize::from(digit)]);
                        self.bytes.extend_from_slice(&pair[usize::from(left == 1)..]);
                    }
                }
                other => self.bytes.push(other),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    fn any_value(rng: &mut Rng, depth: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        match rng.u8(..4) {
            0 => bytes.extend((0..rng.usize(..6)).map(|_| rng.u8(..))),
            1 => bytes.extend((0..rng.usize(..40)).map(|_| *rng.choice(b"00123456789999abcdefgA.-- ").unwrap())),
            2 => bytes.extend((0..rng.usize(120..135)).map(|_| b'a')),
            _ => {
                for _ in 0..if depth < 20 { rng.usize(..4) } else { 0 } {
                    proto::put_number(&mut bytes, rng.u64(..20), rng.u64(..) >> rng.u8(..64));
                    proto::put_bytes(&mut bytes, rng.u64(1..300), &any_value(rng, depth + 1));
                }
            }
        }
        bytes
    }

    #[test]
    fn any_bytes_come_back_as_they_were_and_damaged_ones_never_panic() {
        let mut deep = vec![0xff];
        (0..40).for_each(|_| deep = proto::splice(&[], &[1], &deep).unwrap());
        let numbers = (0..1100).map(|number| number.to_string().into_bytes());
        let overlong = [vec![0x88, 0, 1], vec![8, 0x81, 0], vec![10, 0x81, 0, 7], deep];
        let mut rng = Rng::with_seed(1);
        let values = Vec::from_iter((0..5000).map(|_| any_value(&mut rng, 0)));
        for mut bytes in values.into_iter().chain(numbers).chain(overlong) {
            for _ in 0..2 {
                let mut packed = pack(&bytes);
                assert_eq!(unpack(&packed).as_ref(), Ok(&bytes));
                for damaged in [&mut packed, &mut bytes].into_iter().filter(|bytes| !bytes.is_empty()) {
                    let at = rng.usize(..damaged.len());
                    damaged[at] = rng.u8(..);
                }
                let _ = unpack(&packed);
            }
        }
        assert!(unpack(&[MESSAGE, 10].repeat(100_000)).is_err());
    }

    #[test]
    fn two_endpoints_differ_only_in_their_digits() {
        let endpoint = |address: &str, uid: &str| {
            let endpoint =
                proto::splice(&proto::splice(&[], &[2, 1], address.as_bytes()).unwrap(), &[2, 4, 4], uid.as_bytes());
            let packed = pack(&endpoint.unwrap());
            packed[..packed.len() - 4 - 16].to_vec()
        };
        let first = endpoint("10.1.2.3", "6f1d2c3b-0000-4a5b-8c7d-0123456789ab");
        assert_eq!(first, endpoint("10.128.200.45", "00112233-4455-4677-8899-aabbccddeeff"));
    }
}
