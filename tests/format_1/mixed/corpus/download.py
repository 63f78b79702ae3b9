print('the slot')
