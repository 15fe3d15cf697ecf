//! The events that wait for one receiver, bounded in number and in size.

use std::sync::Arc;

use cavvy_proto::v1::Activity;
use prost::Message;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

const MAX_EVENTS: usize = 4096;
const MAX_BYTES: usize = 16 << 20;

pub struct Sender<T> {
    items: mpsc::Sender<(T, OwnedSemaphorePermit)>,
    room: Arc<Semaphore>,
}

pub struct Receiver<T>(mpsc::Receiver<(T, OwnedSemaphorePermit)>);

pub fn new<T>() -> (Sender<T>, Receiver<T>) {
    let (items, queued) = mpsc::channel(MAX_EVENTS);
    (Sender { items, room: Semaphore::new(MAX_BYTES).into() }, Receiver(queued))
}

impl<T> Sender<T> {
    /// Adds an item that holds this event. Says whether there was room, and a receiver.
    pub fn push(&self, item: T, event: &Activity) -> bool {
        let size = event.encoded_len().try_into().unwrap_or(u32::MAX);
        let room = self.room.clone().try_acquire_many_owned(size);
        room.is_ok_and(|room| self.items.try_send((item, room)).is_ok())
    }
}

impl<T> Receiver<T> {
    /// Gives `None` once the sender is gone and the queue is empty.
    pub async fn pop(&mut self) -> Option<T> {
        self.0.recv().await.map(|(item, _room)| item)
    }
}
