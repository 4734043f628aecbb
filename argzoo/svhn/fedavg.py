"""FedAvg on SVHN."""

from easydict import EasyDict

from fling.pipeline import generic_model_pipeline

exp_args = EasyDict(
    algorithm='fedavg',
    data=dict(
        dataset='svhn',
        data_path='./data/SVHN',
        sample_method=dict(name='dirichlet', alpha=0.5, train_num=2000, test_num=500),
    ),
    learn=dict(global_eps=40, local_eps=2, batch_size=64, optimizer=dict(name='sgd', lr=0.01, momentum=0.9)),
    model=dict(name='resnet8'),
    client=dict(client_num=20, sample_rate=0.5),
)

if __name__ == '__main__':
    generic_model_pipeline(exp_args, seed=0)
