//! Sending and receiving a connection's first record, which may span frames.

use verbus_proto::fragment::{self, Assembled, Assembler};
use verbus_proto::handshake::{Answer, GREETING_LEN_MAX, Hello};
use verbus_proto::record::{self, Kind, Malformed, Record, footprint};

use super::network::{Network, Owner};
use crate::fabric::{Fabric, Frame, LinkId};

pub(super) struct Outgoing {
    bytes: Vec<u8>,
    sent: usize,
    is_sent: bool,
}

impl Outgoing {
    pub fn new(bytes: Vec<u8>) -> Self {
        Self {
            bytes,
            sent: 0,
            is_sent: false,
        }
    }

    /// Sends what the link takes, and returns the number of frames.
    pub fn send(&mut self, fabric: &mut dyn Fabric, link: LinkId) -> usize {
        let record = Record {
            kind: Kind::GREETING,
            tag: 0,
            body: &self.bytes,
        };
        let mut frames = 0;
        while !self.is_sent
            && let Some(frame) = fabric.claim(link, footprint(self.bytes.len() - self.sent + 16))
        {
            let len;
            (len, self.is_sent) = fragment::write(frame, record, &mut self.sent);
            fabric.commit(link, len);
            frames += 1;
        }
        if frames > 0 {
            fabric.flush(link);
        }
        frames
    }

    pub fn is_sent(&self) -> bool {
        self.is_sent
    }
}

pub(super) struct Incoming(Assembler);

impl Default for Incoming {
    fn default() -> Self {
        Self(Assembler::new(GREETING_LEN_MAX))
    }
}

impl Incoming {
    /// Takes the greeting's records off the front of `frame`, and returns it once it is whole.
    pub fn take(&mut self, frame: &mut Frame) -> Result<Option<Vec<u8>>, Malformed> {
        let (mut rest, mut greeting) = (frame.bytes(), None);
        while greeting.is_none() && !rest.is_empty() {
            match self.0.take(record::read(&mut rest)?)? {
                Assembled::Whole(record) if record.kind == Kind::GREETING => {
                    greeting = Some(record.body.to_vec())
                }
                Assembled::Incomplete => {}
                _ => return Err(Malformed("something other than a greeting")),
            }
        }
        frame.range.start = frame.range.end - rest.len() as u32;
        Ok(greeting)
    }
}

impl Network {
    /// Answers a dialler's greeting.
    pub(super) fn greeted(&mut self, owner: Owner, key: usize, bytes: &[u8]) {
        let hello = Hello::decode(bytes).map_err(|cause| Answer::Refused(cause.to_string()));
        let welcome = hello.and_then(|hello| match owner {
            Owner::Stream(stream) => self.admit_subscriber(stream, key, hello),
            Owner::Lane(lane) => self.admit_client(lane, key, hello),
            Owner::Dial(_) => unreachable!("a dial gets answers"),
        });
        match welcome {
            Ok(answer) => {
                self.greet(key, answer.encode());
                self.start_subscription(key);
            }
            Err(answer) => {
                let linger = self.site_of(owner).address.options.linger;
                self.greet(key, answer.encode());
                self.close_when_drained(key, linger);
            }
        }
    }
}
