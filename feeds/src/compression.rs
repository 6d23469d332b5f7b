//! gzip, zstd, xz, bzip2 and LZ4: any number of members, of any of these, with zeros between them.

use std::io::{self, BufRead, ErrorKind, Read};

/// The most bytes that [`is_compressed`] looks at.
pub const MAGIC_LEN: usize = 6;
/// zstd's window may be 128 MiB, which is its own default limit and enough for `--ultra` and `--long`.
const ZSTD_WINDOW_LOG_MAX: u32 = 27;
/// `xz -9` needs 65 MiB.
const XZ_MEMORY_MAX: u64 = 130 << 20;
const BUFFER_LEN: usize = 128 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    Gzip,
    Zstd,
    Xz,
    Bzip2,
    Lz4,
    /// What zstd and LZ4 let other programs put between frames, such as an index.
    Skippable,
}

impl Kind {
    fn of(start: &[u8]) -> Option<Self> {
        Some(match start {
            [0x1f, 0x8b, ..] => Self::Gzip,
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Self::Zstd,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Self::Xz,
            [b'B', b'Z', b'h', b'1'..=b'9', 0x31 | 0x17, ..] => Self::Bzip2,
            [0x04, 0x22, 0x4d, 0x18, ..] | [0x02, 0x21, 0x4c, 0x18, ..] => Self::Lz4,
            [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Skippable,
            _ => return None,
        })
    }
}

/// Whether a file that starts with these bytes is compressed.
pub fn is_compressed(start: &[u8]) -> bool {
    Kind::of(start).is_some()
}

/// The compressed bytes. Unlike `BufReader`, it can look ahead across the end of its buffer.
struct Packed<R> {
    source: R,
    buffer: Box<[u8]>,
    start: usize,
    end: usize,
}

impl<R: Read> Packed<R> {
    /// At least `len` bytes, unless the source ends first.
    fn peek(&mut self, len: usize) -> io::Result<&[u8]> {
        while self.end - self.start < len {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
            match self.source.read(&mut self.buffer[self.end..]) {
                Ok(0) => break,
                Ok(count) => self.end += count,
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                Err(cause) => return Err(cause),
            }
        }
        Ok(&self.buffer[self.start..self.end])
    }
}

impl<R: Read> Read for Packed<R> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(bytes)?;
        self.consume(len);
        Ok(len)
    }
}

impl<R: Read> BufRead for Packed<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.peek(1)
    }

    fn consume(&mut self, len: usize) {
        self.start += len;
    }
}

enum Member<R: Read> {
    Between(Packed<R>),
    Gzip(Box<flate2::bufread::GzDecoder<Packed<R>>>),
    Zstd(zstd::Decoder<'static, Packed<R>>),
    Xz(liblzma::bufread::XzDecoder<Packed<R>>),
    Bzip2(bzip2::bufread::BzDecoder<Packed<R>>),
    Lz4(Box<lz4_flex::frame::FrameDecoder<Packed<R>>>),
}

impl<R: Read> Member<R> {
    /// The next member, or `None` at the end.
    fn next(mut packed: Packed<R>) -> io::Result<Option<Self>> {
        while let zeros @ 1.. = packed.fill_buf()?.iter().take_while(|it| **it == 0).count() {
            packed.consume(zeros);
        }
        let start = packed.peek(MAGIC_LEN)?;
        Ok(Some(match Kind::of(start) {
            None if start.is_empty() => return Ok(None),
            None => {
                return Err(io::Error::other(
                    "bytes that are not compressed follow those that are",
                ));
            }
            Some(Kind::Gzip) => Self::Gzip(flate2::bufread::GzDecoder::new(packed).into()),
            Some(Kind::Zstd) => {
                let mut decoder = zstd::Decoder::with_buffer(packed)?.single_frame();
                decoder.window_log_max(ZSTD_WINDOW_LOG_MAX)?;
                Self::Zstd(decoder)
            }
            Some(Kind::Xz) => {
                let stream = liblzma::stream::Stream::new_stream_decoder(XZ_MEMORY_MAX, 0)?;
                Self::Xz(liblzma::bufread::XzDecoder::new_stream(packed, stream))
            }
            Some(Kind::Bzip2) => Self::Bzip2(bzip2::bufread::BzDecoder::new(packed)),
            Some(Kind::Lz4) => Self::Lz4(lz4_flex::frame::FrameDecoder::new(packed).into()),
            Some(Kind::Skippable) => {
                let mut header = [0; 8];
                packed.read_exact(&mut header)?;
                let len = u32::from_le_bytes(crate::field(&header, 4)).into();
                if io::copy(&mut packed.by_ref().take(len), &mut io::sink())? < len {
                    return Err(io::Error::other(
                        "the file is cut short in a skippable frame",
                    ));
                }
                Self::Between(packed)
            }
        }))
    }

    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let (name, outcome) = match self {
            Self::Between(_) => return Ok(0),
            Self::Gzip(decoder) => ("gzip", decoder.read(bytes)),
            Self::Zstd(decoder) => ("zstd", decoder.read(bytes)),
            Self::Xz(decoder) => ("xz", decoder.read(bytes)),
            Self::Bzip2(decoder) => ("bzip2", decoder.read(bytes)),
            Self::Lz4(decoder) => ("lz4", decoder.read(bytes)),
        };
        outcome.map_err(|cause| {
            io::Error::other(match cause.to_string() {
                _ if cause.kind() == ErrorKind::UnexpectedEof => format!("{name}: the file is cut short"),
                text if text.contains("memory") => format!(
                    "{name}: {text}; a window of up to 128 MiB is read, so pipe in a larger one from `{name} -dc`"
                ),
                text => format!("{name}: {text}"),
            })
        })
    }

    fn into_rest(self) -> Packed<R> {
        match self {
            Self::Between(packed) => packed,
            Self::Gzip(decoder) => decoder.into_inner(),
            Self::Zstd(decoder) => decoder.into_inner(),
            Self::Xz(decoder) => decoder.into_inner(),
            Self::Bzip2(decoder) => decoder.into_inner(),
            Self::Lz4(decoder) => decoder.into_inner(),
        }
    }
}

/// Reads what `source` holds compressed. After an error it gives nothing more.
pub struct Decompressor<R: Read>(Option<Member<R>>);

impl<R: Read> Decompressor<R> {
    /// Reads nothing yet.
    pub fn new(source: R) -> Self {
        Self(Some(Member::Between(Packed {
            source,
            buffer: vec![0; BUFFER_LEN].into(),
            start: 0,
            end: 0,
        })))
    }
}

impl<R: Read> Read for Decompressor<R> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        while let Some(mut member) = self.0.take_if(|_| !bytes.is_empty()) {
            match member.read(bytes)? {
                0 => self.0 = Member::next(member.into_rest())?,
                len => {
                    self.0 = Some(member);
                    return Ok(len);
                }
            }
        }
        Ok(0)
    }
}
