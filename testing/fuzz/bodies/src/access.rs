//! A peer's gets, puts, grants and answers, as one end of a connection takes them.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use verbus_mempool::user::Owner;
use verbus_proto::access::{Op, Refusal};
use verbus_transport::access::{Access, Channel, Direction, Machine, Token, Transfer};
use verbus_transport::error::{Error, ErrorKind};
use verbus_transport::stats::Counters;

use crate::{SEPARATOR, Target, pieces, within};

/// The input is messages. One of a single operation and a byte is an offer of that many bytes.
pub const TARGET: Target = Target {
    seeds,
    check: |input| {
        let _ = Token::decode(input);
        let machine = Machine::new(COUNTERS.row(), Duration::ZERO);
        within(1 << 20, || serve(machine, input))
    },
};

static COUNTERS: LazyLock<Counters> = LazyLock::new(|| Counters::new().expect("a table"));

/// What each region has outside the range that the peer is given.
const PRIVATE: u8 = 0xa5;
const SHARED: std::ops::Range<usize> = 100..300;

const THEIRS: Token = Token {
    key: 7,
    len: 1000,
    access: Access::ReadWrite,
};

fn seeds() -> Vec<Vec<u8>> {
    let with = |op: Op, len| [&op.encode(len)[..], &vec![1; len as usize]].concat();
    let offer = |op: Op, len| [&op.encode(0)[..], &[len]].concat();
    let get = |key| Op::Get {
        id: 1,
        key,
        offset: 8,
        len: 192,
    };
    let put = |offset, left| Op::Put {
        id: 2,
        key: 1,
        offset,
        left,
    };
    let done = |id, refusal| with(Op::Done { id, refusal }, 0);
    let data = |offset| Op::Data { id: 0, offset };
    let (key, nonce) = (THEIRS.key, 1);
    let seeds = [
        vec![
            with(get(0), 0),
            with(get(1), 0),
            with(Op::Ask { id: 3, key: 0 }, 0),
        ],
        vec![with(put(0, 200), 96), offer(put(96, 104), 104)],
        vec![offer(data(0), 192), with(data(192), 8), done(1, None)],
        vec![with(data(0), 8), done(0, Some(Refusal::Revoked))],
        vec![
            with(Op::Grant(THEIRS, None), 0),
            with(Op::Revoke { key, nonce }, 0),
            with(Op::Revoked { key, nonce }, 0),
            with(Op::Pause(true), 0),
        ],
    ];
    seeds.map(|messages| messages.join(SEPARATOR)).into()
}

/// Checks what is sent.
struct Wire;

impl Channel for Wire {
    fn send(&mut self, _: usize, _: usize, pack: &mut dyn FnMut(&mut [u8]) -> usize) -> bool {
        let mut message = [PRIVATE; 128];
        let len = pack(&mut message);
        let mut rest = &message[..len];
        while !rest.is_empty() {
            let (_, data) = Op::read(&mut rest).expect("a whole operation");
            assert!(!data.contains(&PRIVATE), "private bytes were sent");
        }
        true
    }
}

/// Has the first operation's key count from `first_key`, which no input could guess.
fn with_our_keys(message: &[u8], first_key: u64) -> Vec<u8> {
    let mut message = message.to_vec();
    if let [[5..=7, ..], _, key, ..] = message.as_chunks_mut::<8>().0 {
        *key = (u64::from_le_bytes(*key).wrapping_add(first_key)).to_le_bytes();
    }
    message
}

fn serve(mut machine: Machine, input: &[u8]) -> usize {
    let mut bytes = vec![PRIVATE; 400];
    bytes[SHARED].fill(0);
    let mut regions = [(); 4].map(|()| Owner::from(bytes.clone()));
    // Every span could be written, so only the machine's checks protect the first and the last.
    let [read, write, get, put] = regions.each_mut().map(|it| it.span_mut(SHARED).unwrap());
    let first = machine.expose(read, Access::Read, &mut Wire).unwrap();
    machine.expose(write, Access::Write, &mut Wire).unwrap();
    for (direction, local) in [(Direction::Get, get), (Direction::Put, put)] {
        let transfer = Transfer {
            direction,
            token: THEIRS,
            offset: 0,
            local,
        };
        machine.start([transfer].into_iter()).unwrap();
    }
    let take = |message: &&[u8]| {
        machine.pump(&mut Wire);
        let message = with_our_keys(message, first.key);
        let Some(&[len]) = message.get(Op::LEN..) else {
            return machine.receive(&message, &mut Wire).is_ok() && !message.is_empty();
        };
        let Ok(into) = machine.offered(&message[..Op::LEN], len.into()) else {
            return false;
        };
        into.inspect(|span| span.write(0, &vec![2; len.into()]));
        machine.landed();
        true
    };
    let accepted = pieces(input).take_while(take).count();
    machine.revoke(first, Instant::now());
    machine.pump(&mut Wire);
    machine.close(Error::new(ErrorKind::Closed, "the end"), &mut Wire);
    assert_eq!(std::iter::from_fn(|| machine.next_completion()).count(), 2);
    for (index, region) in regions.iter_mut().enumerate() {
        let found = region.get_mut().expect("no span is left");
        if let 1 | 2 = index {
            found[SHARED].fill(0);
        }
        assert!(*found == bytes, "region {index} was written");
    }
    accepted
}
