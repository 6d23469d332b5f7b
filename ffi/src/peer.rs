//! Peers, and the C strings that describe them.

use std::cell::RefCell;
use std::ffi::{CString, c_char};

use verbus::{Peer, Role};

use crate::status::write_c_string;

/// More than any address, label or name needs.
const TEXT_LEN_MAX: usize = 256;

pub(crate) fn c_string(text: impl ToString) -> CString {
    CString::new(text.to_string().replace('\0', " ")).expect("it has no NUL")
}

/// Keeps the strings of a struct that C is shown.
#[derive(Default)]
pub(crate) struct Strings(Vec<CString>);

impl Strings {
    /// The result lasts as long as this does.
    pub fn keep(&mut self, text: impl ToString) -> *const c_char {
        self.0.push(c_string(text));
        self.0[self.0.len() - 1].as_ptr()
    }
}

/// The part that an endpoint plays.
#[repr(C)]
pub enum verbus_role {
    /// One that this header does not know.
    VerbusRoleOther = 0,
    VerbusRolePublisher = 1,
    VerbusRoleSubscriber = 2,
    VerbusRoleServer = 3,
    VerbusRoleClient = 4,
}

impl From<Role> for verbus_role {
    fn from(role: Role) -> Self {
        match role {
            Role::Publisher => Self::VerbusRolePublisher,
            Role::Subscriber => Self::VerbusRoleSubscriber,
            Role::Server => Self::VerbusRoleServer,
            Role::Client => Self::VerbusRoleClient,
            _ => Self::VerbusRoleOther,
        }
    }
}

/// The other end of a connection.
#[repr(C)]
pub struct verbus_peer {
    pub role: verbus_role,
    /// Such as "10.1.0.9:40112". On shared memory it is a label with its process id.
    pub remote: *const c_char,
    /// Our end of the connection, in the same form.
    pub local: *const c_char,
    /// Its stream if it is a publisher, or 0.
    pub stream: u64,
    /// Its `?name=`, or "". The peer chose it, so it proves nothing.
    pub name: *const c_char,
    /// 1 if it uses shared memory, by `shm://` or by `?local=shm`.
    pub is_shm: std::ffi::c_int,
}

impl verbus_peer {
    pub(crate) fn of(peer: &Peer, strings: &mut Strings) -> Self {
        Self::with(peer, texts(peer).map(|text| strings.keep(text)))
    }

    /// The same without allocating. It lasts until the thread's next call.
    pub(crate) fn latest(peer: &Peer) -> *const Self {
        // It has no destructor, since handles work while their thread ends.
        type Latest = (Option<verbus_peer>, [[u8; TEXT_LEN_MAX]; 3]);
        thread_local!(static LATEST: RefCell<Latest> = const { RefCell::new((None, [[0; TEXT_LEN_MAX]; 3])) });
        LATEST.with_borrow_mut(|(latest, buffers)| {
            for (buffer, text) in buffers.iter_mut().zip(texts(peer)) {
                write_c_string(buffer, text);
            }
            let texts = buffers.each_ref().map(|buffer| buffer.as_ptr().cast());
            std::ptr::from_ref(latest.insert(Self::with(peer, texts)))
        })
    }

    fn with(peer: &Peer, [remote, local, name]: [*const c_char; 3]) -> Self {
        Self {
            role: peer.role.into(),
            remote,
            local,
            stream: peer.stream.map_or(0, |stream| stream.get()),
            name,
            is_shm: peer.is_shm.into(),
        }
    }
}

fn texts(peer: &Peer) -> [&str; 3] {
    [
        &peer.remote,
        &peer.local,
        peer.name.as_deref().unwrap_or_default(),
    ]
}
