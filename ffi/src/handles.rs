//! Handles. Each is a number cast to a pointer and looked up among the slots, so that a stale,
//! foreign or wild one is refused and never dereferenced.

use std::cell::RefMut;
use std::ffi::{c_int, c_void};
use std::ptr::without_provenance;

use verbus::{Confirmations, Exposure, Remote, Server};

use crate::archive::Archive;
use crate::client::Client;
use crate::node::Node;
use crate::publisher::Publisher;
use crate::region::Region;
use crate::server::Reply;
use crate::slots::{self, Slot};
use crate::status::{Failure, Result, guarded, verbus_status};
use crate::subscriber::Subscriber;
use crate::wait_set::WaitSet;

/// A type that C sees only through a pointer.
pub(crate) trait Opaque {
    type Inner;
    const NAME: &str;
    fn wrap(inner: Self::Inner) -> Object;
    fn inner(object: &mut Object) -> Option<&mut Self::Inner>;
}

macro_rules! objects {
    ($($variant:ident($inner:ty) as $module:ident::$opaque:ident,)+) => {
        pub(crate) enum Object {
            $($variant($inner),)+
        }

        impl Object {
            fn name(&self) -> &'static str {
                match self {
                    $(Self::$variant(_) => stringify!($opaque),)+
                }
            }
        }

        $(impl Opaque for crate::$module::$opaque {
            type Inner = $inner;
            const NAME: &str = stringify!($opaque);

            fn wrap(inner: $inner) -> Object {
                Object::$variant(inner)
            }

            #[inline(always)]
            fn inner(object: &mut Object) -> Option<&mut $inner> {
                match object {
                    Object::$variant(inner) => Some(inner),
                    _ => None,
                }
            }
        })+
    };
}

objects! {
    Node(Box<Node>) as node::verbus_node,
    Publisher(Box<Publisher>) as publisher::verbus_publisher,
    Subscriber(Box<Subscriber>) as subscriber::verbus_subscriber,
    Server(Box<Server>) as server::verbus_server,
    Reply(Reply) as server::verbus_reply,
    Client(Box<Client>) as client::verbus_client,
    Archive(Box<Archive>) as archive::verbus_archive,
    Confirmations(Box<Confirmations>) as confirmations::verbus_confirmations,
    Region(Box<Region>) as region::verbus_region,
    Remote(Box<Remote>) as remote::verbus_remote,
    Exposure(Box<Exposure>) as remote::verbus_exposure,
    WaitSet(Box<WaitSet>) as wait_set::verbus_wait_set,
}

/// Makes a handle.
pub(crate) fn insert<T: Opaque>(inner: T::Inner) -> Result<*mut T> {
    let cause = "this process has 16,777,216 handles; free some";
    let full = || Failure::new(verbus_status::VerbusExhausted, cause);
    let (slot, handle) = Slot::claim().ok_or_else(full)?;
    slot.object.replace(Some(T::wrap(inner)));
    Ok(std::ptr::without_provenance_mut(handle as usize))
}

/// An object that one call has to itself.
pub(crate) struct Lease {
    slot: &'static Slot,
    object: RefMut<'static, Option<Object>>,
}

impl Lease {
    #[inline(always)]
    pub fn of<T>(handle: *const T) -> Result<Self> {
        let handle = handle.addr() as u64;
        let Some(slot) = Slot::find(handle) else {
            return Err(unknown(handle));
        };
        let busy = "the handle is in use: it is listed twice, or this is inside its own callback";
        let object = (slot.object.try_borrow_mut()).map_err(|_| Failure::misuse(busy))?;
        Ok(Self { slot, object })
    }

    pub fn object(&self) -> &Object {
        self.object.as_ref().expect("a slot with a handle is full")
    }

    pub fn object_mut(&mut self) -> &mut Object {
        self.object.as_mut().expect("a slot with a handle is full")
    }

    /// The object, if it is what `T` stands for.
    #[inline(always)]
    pub fn typed<T: Opaque>(&mut self) -> Result<&mut T::Inner> {
        if self.object.as_mut().and_then(T::inner).is_none() {
            return Err(wrong_type(self.object(), T::NAME));
        }
        let inner = self.object.as_mut().and_then(T::inner);
        Ok(inner.expect("just checked"))
    }

    /// Ends the handle, and keeps the object.
    pub fn remove(mut self) -> Object {
        let object = self.object.take().expect("a slot with a handle is full");
        self.slot.release();
        object
    }
}

#[cold]
fn unknown(handle: u64) -> Failure {
    Failure::misuse(match handle {
        0 => "the handle is null",
        _ if slots::is_inherited(handle) => {
            "the handle was made before a fork, and belongs to the parent; make a new node"
        }
        _ => "the handle has been freed, is another thread's, or is not a handle",
    })
}

/// Frees all the handles of this thread.
pub(crate) fn free_all() {
    let leases = slots::handles().map(|handle| Lease::of(without_provenance::<()>(handle as _)));
    let mut objects: Vec<_> = leases.flatten().map(Lease::remove).collect();
    // Readers first, or a stream or a server could wait for one that will never read.
    objects.sort_by_key(|object| match object {
        Object::Subscriber(_) | Object::Client(_) | Object::Confirmations(_) => 0,
        Object::Reply(_) => 1,
        // It reads on its own threads, and is to store how the streams stopped.
        Object::Archive(_) => 3,
        _ => 2,
    });
}

#[cold]
pub(crate) fn wrong_type(found: &Object, wanted: &str) -> Failure {
    let found = found.name();
    Failure::misuse(format_args!("the handle is a {found}, not a {wanted}"))
}

/// Runs the body of an exported function on the object behind `handle`.
#[inline(always)]
pub(crate) fn with<T: Opaque>(
    handle: *const T,
    body: impl FnOnce(&mut T::Inner) -> Result,
) -> c_int {
    guarded(
        #[inline(always)]
        || body(Lease::of(handle)?.typed::<T>()?),
    )
}

/// Frees a handle of any type, in any order. Null is allowed.
///
/// Freeing the last of a node and its publishers interrupts the stream, like verbus_node_abort():
/// only verbus_node_close() ends it.
/// Freeing a reply answers its request with an error.
/// A region that is in use gives VERBUS_IN_USE, and stays.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_free(handle: *mut c_void) -> c_int {
    guarded(|| {
        if !handle.is_null() {
            let lease = Lease::of(handle)?;
            if let Object::Region(region) = lease.object() {
                region.check_free(verbus_status::VerbusInUse)?;
                crate::region::end(lease);
            } else {
                drop(lease.remove());
            }
        }
        Ok(0)
    })
}
